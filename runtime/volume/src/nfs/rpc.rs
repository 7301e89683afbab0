//! ONC RPC over TCP (RFC 5531), and the MOUNT protocol.

use std::io;

use aenv_wire::volume::{
    LAST_FRAGMENT, MAX_RECORD_BYTES, MOUNT_PROGRAM as MOUNT, NFS_PROGRAM as NFS, VERSION,
};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::caller::Caller;
use super::procedures::{self, Call, Session};
use super::xdr::{Failure, Reader, Result, Writer};

const NULL: u32 = 0;
const MNT: u32 = 1;
const UMNT: u32 = 3;
const AUTH_SYS: u32 = 1;

const SUCCESS: u32 = 0;
const PROGRAM_UNAVAILABLE: u32 = 1;
const VERSION_MISMATCH: u32 = 2;
const PROCEDURE_UNAVAILABLE: u32 = 3;
const GARBAGE_ARGUMENTS: u32 = 4;

pub async fn read_record(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut record = Vec::new();
    loop {
        let mark = stream.read_u32().await?;
        let len = (mark & !LAST_FRAGMENT) as usize;
        if len == 0 || record.len() + len > MAX_RECORD_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        record.reserve(len);
        let received = (&mut *stream)
            .take(len as u64)
            .read_to_end(&mut record)
            .await?;
        if received < len {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if mark & LAST_FRAGMENT != 0 {
            return Ok(record);
        }
    }
}

/// Gives the reply, as a record, or nothing for what is not a call at all. It blocks.
pub fn answer(session: &Session, record: &[u8]) -> Option<Vec<u8>> {
    let mut args = Reader(record);
    let id = args.u32().ok()?;
    let is_call = args.u32().ok()? == 0;
    let rpc_version = args.u32().ok()?;
    if !is_call || rpc_version != 2 {
        return None;
    }
    let mut out = Writer::default();
    // Room for the record's mark, then: a reply, accepted, with an empty verifier.
    out.words(&[0, id, 1, 0, 0, 0]);
    let header = out.0.len();
    if dispatch(session, args, &mut out).is_err() {
        out.0.truncate(header);
        out.u32(GARBAGE_ARGUMENTS);
    }
    let mark = (out.0.len() - 4) as u32 | LAST_FRAGMENT;
    out.0[..4].copy_from_slice(&mark.to_be_bytes());
    Some(out.0)
}

fn dispatch(session: &Session, mut args: Reader, out: &mut Writer) -> Result<()> {
    let program = args.u32()?;
    let version = args.u32()?;
    let number = args.u32()?;
    let flavor = args.u32()?;
    let credentials = args.bytes()?;
    let caller = if flavor == AUTH_SYS {
        Caller::decode(Reader(credentials))?
    } else {
        Caller::nobody()
    };
    let _verifier = (args.u32()?, args.bytes()?);

    match (program, version, number, procedures::find(number)) {
        (NFS | MOUNT, VERSION, NULL, _) | (MOUNT, VERSION, UMNT, _) => out.u32(SUCCESS),
        (MOUNT, VERSION, MNT, _) => {
            let name = args.bytes()?.strip_prefix(b"/");
            match session
                .exports
                .iter()
                .find(|export| Some(export.id.as_str().as_bytes()) == name)
            {
                Some(export) => out
                    .words(&[SUCCESS, 0])
                    .bytes(&export.root_handle)
                    .words(&[1, AUTH_SYS]),
                None => out.words(&[SUCCESS, libc::EACCES as u32]),
            }
        }
        (NFS, VERSION, _, Some((procedure, absent_attributes))) => {
            let before_status = out.u32(SUCCESS).0.len();
            match procedure(&mut Call {
                session,
                caller: &caller,
                args,
                out: out.u32(0),
            }) {
                Err(Failure::Status(status)) => {
                    out.0.truncate(before_status);
                    out.u32(status).words(&[0; 4][..absent_attributes])
                }
                done => return done,
            }
        }
        (NFS | MOUNT, VERSION, ..) => out.u32(PROCEDURE_UNAVAILABLE),
        (NFS | MOUNT, ..) => out.words(&[VERSION_MISMATCH, VERSION, VERSION]),
        _ => out.u32(PROGRAM_UNAVAILABLE),
    };
    Ok(())
}
