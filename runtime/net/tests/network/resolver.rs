//! A stand-in DNS server that notes what it is asked, and a client for guests.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::sync::{Arc, Mutex};
use std::thread;

use aenv_net::NAMESERVER;

use crate::world::{ALPHA, BETA, GAMMA, Namespace, PRIVATE};

pub struct Resolver(Arc<Mutex<Vec<String>>>);

impl Resolver {
    pub fn start(address: &str) -> Self {
        let asked = Arc::new(Mutex::new(Vec::new()));
        let udp = UdpSocket::bind(address).unwrap();
        let log = asked.clone();
        thread::spawn(move || {
            let mut buffer = [0; 512];
            while let Ok((length, peer)) = udp.recv_from(&mut buffer) {
                udp.send_to(&answer(&buffer[..length], 512, &log), peer)
                    .unwrap();
            }
        });
        let tcp = TcpListener::bind(address).unwrap();
        let log = asked.clone();
        thread::spawn(move || {
            for mut stream in tcp.incoming().flatten() {
                let response = answer(&read_framed(&mut stream), usize::MAX, &log);
                write_framed(&mut stream, &response);
            }
        });
        Self(asked)
    }

    pub fn was_asked(&self, name: &str) -> bool {
        self.0.lock().unwrap().iter().any(|asked| asked == name)
    }
}

fn answer(query: &[u8], limit: usize, log: &Mutex<Vec<String>>) -> Vec<u8> {
    let mut labels = Vec::new();
    let mut at = 12;
    while query[at] != 0 {
        labels.push(String::from_utf8_lossy(
            &query[at + 1..][..query[at].into()],
        ));
        at += 1 + usize::from(query[at]);
    }
    let name = labels.join(".");
    log.lock().unwrap().push(name.clone());
    let record = |kind, data: &[u8]| {
        [
            &[0xc0, 12, 0, kind, 0, 1, 0, 0, 0, 1, 0, data.len() as u8],
            data,
        ]
        .concat()
    };
    let records = match name.as_str() {
        "alpha.test" => vec![record(1, &ALPHA.octets())],
        "www.beta.test" => vec![record(1, &BETA.octets())],
        "gamma.test" => vec![record(1, &GAMMA.octets())],
        "private.test" => vec![record(1, &PRIVATE.octets())],
        "alias.test" => vec![record(5, &encode("alpha.test")), record(1, &ALPHA.octets())],
        "large.test" => vec![record(1, &GAMMA.octets()); 100],
        _ => Vec::new(),
    };
    let code = if records.is_empty() { 3 } else { 0 };
    let truncated = records.concat().len() > limit;
    let records = if truncated { Vec::new() } else { records };
    let header = [
        0x81 | u8::from(truncated) << 1,
        0x80 | code,
        0,
        1,
        0,
        records.len() as u8,
        0,
        0,
        0,
        0,
    ];
    [&query[..2], &header, &query[12..at + 5], &records.concat()].concat()
}

fn encode(name: &str) -> Vec<u8> {
    name.split('.')
        .flat_map(|label| std::iter::once(label.len() as u8).chain(label.bytes()))
        .chain([0])
        .collect()
}

fn read_framed(stream: &mut TcpStream) -> Vec<u8> {
    let mut length = [0; 2];
    stream.read_exact(&mut length).unwrap();
    let mut message = vec![0; u16::from_be_bytes(length).into()];
    stream.read_exact(&mut message).unwrap();
    message
}

fn write_framed(stream: &mut TcpStream, message: &[u8]) {
    stream
        .write_all(&[&(message.len() as u16).to_be_bytes(), message].concat())
        .unwrap();
}

impl Namespace {
    /// The name's last address. Like the C library, it asks again over TCP if the answer is cut short.
    pub fn resolve(&self, name: &str) -> Option<Ipv4Addr> {
        let query = [
            &[7, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0][..],
            &encode(name),
            &[0, 1, 0, 1],
        ]
        .concat();
        let socket = self.udp(NAMESERVER, 53);
        let mut response = vec![0; 512];
        socket.send(&query).unwrap();
        let length = socket.recv(&mut response).unwrap();
        response.truncate(length);
        if response[2] & 2 != 0 {
            let mut stream = self.connect(NAMESERVER, 53).unwrap();
            write_framed(&mut stream, &query);
            response = read_framed(&mut stream);
        }
        assert_eq!(
            (&response[..2], &response[12..query.len()]),
            (&query[..2], &query[12..])
        );
        (response[7] > 0).then(|| Ipv4Addr::from(*response.last_chunk::<4>().unwrap()))
    }
}
