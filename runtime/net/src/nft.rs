//! nftables in the calling thread's namespace: the `nft` program for rules, netlink for what must be quick.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::Deserialize;
use serde_json::Value;

use crate::netlink::{CREATE, Message, Socket, find_attribute, read_u32};

const DEADLINE: Duration = Duration::from_secs(60);
const ELEMENTS_PER_REQUEST: usize = 256;

const NFTA_GEN_ID: u16 = 1;
const NFTA_SET_ELEM_LIST_TABLE: u16 = 1;
const NFTA_SET_ELEM_LIST_SET: u16 = 2;
const NFTA_SET_ELEM_LIST_ELEMENTS: u16 = 3;
const NFTA_LIST_ELEM: u16 = 1;
const NFTA_SET_ELEM_KEY: u16 = 1;
const NFTA_SET_ELEM_DATA: u16 = 2;
const NFTA_SET_ELEM_TIMEOUT: u16 = 4;
const NFTA_DATA_VALUE: u16 = 1;

#[derive(Deserialize)]
pub struct Chain {
    pub family: String,
    pub table: String,
    pub name: String,
    pub hook: Option<String>,
    pub policy: Option<String>,
}

/// Applies a script as one transaction.
pub fn apply(script: &str) -> Result<()> {
    nft(&["-f", "-"], script).map(drop)
}

/// Runs commands in nft's JSON form, which needs no quoting of other people's names. Returns what they list.
pub fn json(commands: &[Value]) -> Result<Vec<Value>> {
    listed(&nft(
        &[
            "-j",
            &serde_json::json!({ "nftables": commands }).to_string(),
        ],
        "",
    )?)
}

pub fn chains() -> Result<Vec<Chain>> {
    let objects = listed(&nft(&["-j", "list", "chains"], "")?)?;
    Ok(objects
        .iter()
        .filter_map(|object| Chain::deserialize(&object["chain"]).ok())
        .collect())
}

fn listed(output: &str) -> Result<Vec<Value>> {
    if output.trim().is_empty() {
        return Ok(Vec::new());
    }
    let mut document: Value = serde_json::from_str(output).context("cannot read nft's output")?;
    Ok(serde_json::from_value(document["nftables"].take())?)
}

/// The inside of an anonymous set.
pub fn elements<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items
        .into_iter()
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(", ")
}

fn nft(arguments: &[&str], input: &str) -> Result<String> {
    let program = aenv_programs::find("nft")
        .context("nft is not installed; run `aenv setup`, or install nftables")?;
    run(Command::new(program).args(arguments), input)
}

/// Runs a firewall program, which reads all of its input before it writes.
pub fn run(command: &mut Command, input: &str) -> Result<String> {
    let name = command.get_program().display().to_string();
    let command = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command
        .spawn()
        .with_context(|| format!("cannot run {name}"))?;
    let pid = Pid::from_raw(child.id().cast_signed());
    let input = input.to_owned();
    let (sender, receiver) = mpsc::channel();
    std::thread::Builder::new().spawn(move || {
        // A program that stops reading has failed, and its own message is the better one.
        let _ = child
            .stdin
            .take()
            .map(|mut stdin| stdin.write_all(input.as_bytes()));
        sender.send(child.wait_with_output())
    })?;
    let Ok(output) = receiver.recv_timeout(DEADLINE) else {
        kill(pid, Signal::SIGKILL)?;
        bail!("{name} did not finish in {} seconds", DEADLINE.as_secs());
    };
    let output = output?;
    let message: String = String::from_utf8_lossy(&output.stderr)
        .trim()
        .chars()
        .take(600)
        .collect();
    ensure!(output.status.success(), "{name} failed: {message}");
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// A number that changes whenever anybody changes the namespace's rules.
pub fn generation(socket: &mut Socket) -> io::Result<Option<u32>> {
    let replies = socket.call([Message::netfilter(
        libc::NFNL_SUBSYS_NFTABLES,
        libc::NFT_MSG_GETGEN,
        0,
    )])?;
    Ok(replies
        .first()
        .and_then(|reply| read_u32(find_attribute(reply.get(4..)?, NFTA_GEN_ID)?, 0)))
}

/// Puts addresses in a set, each for its own time from now.
pub fn add_addresses(
    socket: &mut Socket,
    table: &str,
    set: &str,
    addresses: &BTreeMap<Ipv4Addr, Duration>,
) -> io::Result<()> {
    for chunk in Vec::from_iter(addresses).chunks(ELEMENTS_PER_REQUEST) {
        let request = |command, flags| {
            Message::netfilter(libc::NFNL_SUBSYS_NFTABLES, command, flags)
                .text(NFTA_SET_ELEM_LIST_TABLE, table)
                .text(NFTA_SET_ELEM_LIST_SET, set)
                .nested(NFTA_SET_ELEM_LIST_ELEMENTS, |list| {
                    chunk.iter().fold(list, |list, (address, lifetime)| {
                        element(list, address, lifetime)
                    })
                })
        };
        // Older kernels keep an existing element's expiry, so it is replaced, in one transaction.
        socket.call([
            bracket(libc::NFNL_MSG_BATCH_BEGIN),
            request(libc::NFT_MSG_NEWSETELEM, CREATE),
            request(libc::NFT_MSG_DELSETELEM, 0),
            request(libc::NFT_MSG_NEWSETELEM, CREATE),
            bracket(libc::NFNL_MSG_BATCH_END),
        ])?;
    }
    Ok(())
}

fn bracket(kind: i32) -> Message {
    Message::new(kind as u16, 0, &[0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8])
}

fn element(list: Message, address: &Ipv4Addr, lifetime: &Duration) -> Message {
    list.nested(NFTA_LIST_ELEM, |element| {
        element
            .nested(NFTA_SET_ELEM_KEY, |key| {
                key.bytes(NFTA_DATA_VALUE, &address.octets())
            })
            .bytes(
                NFTA_SET_ELEM_TIMEOUT,
                &(lifetime.as_millis() as u64).to_be_bytes(),
            )
    })
}

/// Some elements of a map whose values are addresses.
pub struct Entries {
    map: &'static str,
    elements: Vec<(Vec<u8>, [u8; 4])>,
}

impl Entries {
    pub fn new(map: &'static str) -> Self {
        Self {
            map,
            elements: Vec::new(),
        }
    }

    pub fn add(&mut self, key: Vec<u8>, value: [u8; 4]) {
        self.elements.push((key, value));
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    Add,
    Delete,
}

/// In one transaction.
pub fn change_maps(
    socket: &mut Socket,
    table: &str,
    change: Change,
    entries: &[Entries],
) -> io::Result<()> {
    let (command, flags) = match change {
        Change::Add => (libc::NFT_MSG_NEWSETELEM, CREATE),
        Change::Delete => (libc::NFT_MSG_DELSETELEM, 0),
    };
    let entry = |list: Message, (key, value): &(Vec<u8>, [u8; 4])| {
        list.nested(NFTA_LIST_ELEM, |element| {
            let element = element.nested(NFTA_SET_ELEM_KEY, |it| it.bytes(NFTA_DATA_VALUE, key));
            match change {
                Change::Add => {
                    element.nested(NFTA_SET_ELEM_DATA, |it| it.bytes(NFTA_DATA_VALUE, value))
                }
                Change::Delete => element,
            }
        })
    };
    let mut batch = vec![bracket(libc::NFNL_MSG_BATCH_BEGIN)];
    for Entries { map, elements } in entries {
        batch.extend(elements.chunks(ELEMENTS_PER_REQUEST).map(|chunk| {
            Message::netfilter(libc::NFNL_SUBSYS_NFTABLES, command, flags)
                .text(NFTA_SET_ELEM_LIST_TABLE, table)
                .text(NFTA_SET_ELEM_LIST_SET, map)
                .nested(NFTA_SET_ELEM_LIST_ELEMENTS, |list| {
                    chunk.iter().fold(list, entry)
                })
        }));
    }
    batch.push(bracket(libc::NFNL_MSG_BATCH_END));
    socket.call(batch).map(drop)
}
