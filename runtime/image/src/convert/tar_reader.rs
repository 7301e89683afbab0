//! Reads a layer's tar stream. The `tar` crate parses single headers for us, but its reader splits binary extended
//! attributes at newlines, knows no PAX sparse files, and bounds no header.

use std::collections::BTreeMap;
use std::io::{self, Read};

use tar::{EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

use super::invalid;

const RECORD: u64 = 512;
const LARGEST_EXTENSION: u64 = 1 << 20;
const MOST_SPARSE_PIECES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Time {
    pub seconds: i64,
    pub nanoseconds: u32,
}

#[derive(Debug, PartialEq)]
pub enum Kind {
    /// `pieces` are the offsets and lengths of the stored bytes, in order. The rest is holes.
    File {
        size: u64,
        pieces: Vec<(u64, u64)>,
    },
    Directory,
    Symlink(Vec<u8>),
    HardLink(Vec<u8>),
    CharacterDevice(u32, u32),
    BlockDevice(u32, u32),
    Fifo,
}

#[derive(Debug, Default)]
pub struct Attributes {
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    pub modified: Time,
    pub accessed: Time,
    pub xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
}

#[derive(Debug)]
pub struct Member {
    pub path: Vec<u8>,
    pub kind: Kind,
    pub attributes: Attributes,
}

/// What the extension headers before a member say about it, by PAX key.
type Overrides = BTreeMap<Vec<u8>, Vec<u8>>;

/// Reading from it gives the stored bytes of the current member.
pub struct TarReader<R> {
    input: io::Take<R>,
    padding: u64,
}

impl<R: Read> Read for TarReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.input.read(buffer)? {
            0 if self.input.limit() > 0 && !buffer.is_empty() => {
                Err(invalid("the archive is cut short"))
            }
            length => Ok(length),
        }
    }
}

impl<R: Read> TarReader<R> {
    pub fn new(input: R) -> Self {
        Self {
            input: input.take(0),
            padding: 0,
        }
    }

    pub fn next_member(&mut self) -> io::Result<Option<Member>> {
        let mut overrides = Overrides::new();
        while let Some(header) = self.next_header()? {
            let key: &[u8] = match header.entry_type() {
                EntryType::GNULongName => b"path",
                EntryType::GNULongLink => b"linkpath",
                EntryType::XHeader => {
                    overrides = parse_pax(&self.read_extension(&header)?, overrides)?;
                    continue;
                }
                EntryType::XGlobalHeader => {
                    self.read_extension(&header)?;
                    continue;
                }
                _ => return self.member(&header, &overrides).map(Some),
            };
            let mut name = self.read_extension(&header)?;
            name.truncate(
                name.iter()
                    .position(|byte| *byte == 0)
                    .unwrap_or(name.len()),
            );
            overrides.insert(key.to_vec(), name);
        }
        Ok(None)
    }

    /// Some tools leave out the closing records and the last padding, so the stream may end wherever a member does.
    fn next_header(&mut self) -> io::Result<Option<Header>> {
        if self.input.limit() > 0 {
            io::copy(self, &mut io::sink())?;
        }
        let padding = std::mem::take(&mut self.padding);
        let mut bytes = Vec::with_capacity(2 * RECORD as usize);
        self.input
            .get_mut()
            .take(padding + RECORD)
            .read_to_end(&mut bytes)?;
        let record = bytes.get(padding as usize..).unwrap_or_default();
        if record.iter().all(|byte| *byte == 0) {
            return Ok(None);
        }
        if record.len() < RECORD as usize {
            return Err(invalid("the archive is cut short"));
        }
        let header = Header::from_byte_slice(record).clone();
        let mut expected = header.clone();
        expected.set_cksum();
        if header.cksum().ok() != expected.cksum().ok() {
            return Err(invalid("this is not a tar archive, or it is damaged"));
        }
        Ok(Some(header))
    }

    fn begin_contents(&mut self, length: u64) {
        self.input.set_limit(length);
        self.padding = length.wrapping_neg() % RECORD;
    }

    fn read_extension(&mut self, header: &Header) -> io::Result<Vec<u8>> {
        let length = field(header.entry_size())?;
        if length > LARGEST_EXTENSION {
            return Err(invalid(format!(
                "a tar header of {length} bytes is over the limit of {LARGEST_EXTENSION}"
            )));
        }
        self.begin_contents(length);
        let mut contents = Vec::new();
        self.read_to_end(&mut contents)?;
        Ok(contents)
    }

    fn member(&mut self, header: &Header, overrides: &Overrides) -> io::Result<Member> {
        let text = |key: &str| {
            overrides
                .get(key.as_bytes())
                .filter(|value| !value.is_empty())
        };
        let path = text("GNU.sparse.name")
            .or(text("path"))
            .cloned()
            .unwrap_or_else(|| header.path_bytes().into());
        let link = || {
            text("linkpath")
                .cloned()
                .unwrap_or_else(|| header.link_name_bytes().unwrap_or_default().into())
        };
        let device =
            || Ok::<_, io::Error>((field(header.device_major())?, field(header.device_minor())?));
        let kind = match header.entry_type() {
            EntryType::Directory => Kind::Directory,
            EntryType::Regular if path.ends_with(b"/") => Kind::Directory,
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                self.file(header, overrides)?
            }
            EntryType::Symlink => Kind::Symlink(link()),
            EntryType::Link => Kind::HardLink(link()),
            EntryType::Char => {
                device().map(|(a, b)| Kind::CharacterDevice(a.unwrap_or(0), b.unwrap_or(0)))?
            }
            EntryType::Block => {
                device().map(|(a, b)| Kind::BlockDevice(a.unwrap_or(0), b.unwrap_or(0)))?
            }
            EntryType::Fifo => Kind::Fifo,
            other => {
                let path = path.escape_ascii();
                let letter = other.as_byte().escape_ascii();
                return Err(invalid(format!(
                    "{path} has the unknown tar type '{letter}'"
                )));
            }
        };

        let old = header.as_old();
        let id = |key, bytes: &[u8], value| {
            let id = text(key).map_or_else(|| optional_field(bytes, value), |text| number(text))?;
            u32::try_from(id).map_err(|_| {
                invalid(format!(
                    "{} has the {key} {id}, over 32 bits",
                    path.escape_ascii()
                ))
            })
        };
        let modified = match text("mtime") {
            Some(text) => time(text)?,
            None => Time {
                seconds: optional_field(&old.mtime, header.mtime())? as i64,
                nanoseconds: 0,
            },
        };
        let xattr = |(key, value): (&Vec<u8>, &Vec<u8>)| {
            Some((key.strip_prefix(b"SCHILY.xattr.")?.into(), value.clone()))
        };
        let attributes = Attributes {
            mode: (optional_field(&old.mode, header.mode())? & 0o7777) as u16,
            uid: id("uid", &old.uid, header.uid())?,
            gid: id("gid", &old.gid, header.gid())?,
            modified,
            accessed: text("atime").map_or(Ok(modified), |text| time(text))?,
            xattrs: overrides.iter().filter_map(xattr).collect(),
        };
        Ok(Member {
            path,
            kind,
            attributes,
        })
    }

    fn file(&mut self, header: &Header, overrides: &Overrides) -> io::Result<Kind> {
        let text = |key: &str| overrides.get(key.as_bytes());
        let stored =
            text("size").map_or_else(|| field(header.entry_size()), |text| number(text))?;
        let gnu_sparse = header
            .as_gnu()
            .filter(|_| header.entry_type().is_gnu_sparse());
        let mut map = Vec::new();
        if let Some(gnu) = gnu_sparse {
            push_gnu_pieces(&mut map, &gnu.sparse)?;
            let mut extended = gnu.is_extended();
            while extended {
                let mut more = GnuExtSparseHeader::new();
                self.begin_contents(RECORD);
                self.read_exact(more.as_mut_bytes())?;
                push_gnu_pieces(&mut map, more.sparse())?;
                extended = more.is_extended();
            }
        }
        self.begin_contents(stored);
        let size = match (
            gnu_sparse,
            text("GNU.sparse.realsize").or(text("GNU.sparse.size")),
        ) {
            (Some(gnu), _) => field(gnu.real_size())?,
            (None, Some(size)) => {
                map = match text("GNU.sparse.map") {
                    Some(list) => list
                        .split(|byte| *byte == b',')
                        .map(number)
                        .collect::<io::Result<_>>()?,
                    None if text("GNU.sparse.major").is_some() => self.read_leading_map()?,
                    None => Vec::new(),
                };
                number(size)?
            }
            (None, None) => {
                return Ok(Kind::File {
                    size: stored,
                    pieces: vec![(0, stored)],
                });
            }
        };

        let pieces: Vec<_> = map.chunks_exact(2).map(|pair| (pair[0], pair[1])).collect();
        let end = pieces.iter().try_fold(0, |end, (offset, length)| {
            offset.checked_add(*length).filter(|_| *offset >= end)
        });
        if end.is_none_or(|end| end > size)
            || pieces.iter().map(|piece| piece.1).sum::<u64>() != self.input.limit()
        {
            return Err(invalid(
                "the map of a sparse file does not fit its contents",
            ));
        }
        Ok(Kind::File { size, pieces })
    }

    /// Version 1 of PAX's sparse format starts the contents with a count of pieces and then the pieces, a number a line.
    fn read_leading_map(&mut self) -> io::Result<Vec<u64>> {
        let mut numbers = Vec::new();
        let mut line = Vec::new();
        let is_whole = |numbers: &[u64]| {
            numbers
                .first()
                .is_some_and(|count| numbers.len() as u64 > count * 2)
        };
        while !is_whole(&numbers) {
            let mut record = [0; RECORD as usize];
            self.read_exact(&mut record)
                .map_err(|_| invalid("the map of a sparse file is cut short"))?;
            for byte in record {
                match byte {
                    _ if is_whole(&numbers) => break,
                    b'\n' => numbers.push(number(&std::mem::take(&mut line))?),
                    _ => line.push(byte),
                }
                if line.len() > 20
                    || numbers
                        .first()
                        .is_some_and(|count| *count > MOST_SPARSE_PIECES)
                {
                    return Err(invalid("the map of a sparse file is too large"));
                }
            }
        }
        Ok(numbers.split_off(1))
    }
}

fn push_gnu_pieces(map: &mut Vec<u64>, pieces: &[GnuSparseHeader]) -> io::Result<()> {
    for piece in pieces.iter().filter(|piece| !piece.is_empty()) {
        map.extend([field(piece.offset())?, field(piece.length())?]);
    }
    if map.len() as u64 > MOST_SPARSE_PIECES * 2 {
        return Err(invalid("the map of a sparse file is too large"));
    }
    Ok(())
}

/// Adds records of the form `LENGTH KEY=VALUE\n` to the GNU long names among `earlier`.
fn parse_pax(mut records: &[u8], mut earlier: Overrides) -> io::Result<Overrides> {
    let malformed = || invalid("a PAX header is malformed");
    earlier.retain(|key, _| key == b"path" || key == b"linkpath");
    while !records.is_empty() {
        let space = records
            .iter()
            .position(|byte| *byte == b' ')
            .ok_or_else(malformed)?;
        let (record, rest) = records
            .split_at_checked(number(&records[..space])? as usize)
            .ok_or_else(malformed)?;
        let pair = record
            .get(space + 1..)
            .and_then(|pair| pair.strip_suffix(b"\n"))
            .ok_or_else(malformed)?;
        let equals = pair
            .iter()
            .position(|byte| *byte == b'=')
            .ok_or_else(malformed)?;
        let key = &pair[..equals];
        let value = &pair[equals + 1..];
        // The oldest sparse format repeats these two keys, where the next has one list.
        if key == b"GNU.sparse.offset" || key == b"GNU.sparse.numbytes" {
            let map = earlier.entry(b"GNU.sparse.map".into()).or_default();
            if !map.is_empty() {
                map.push(b',');
            }
            map.extend(value);
        } else {
            earlier.insert(key.into(), value.into());
        }
        records = rest;
    }
    Ok(earlier)
}

fn field<T>(parsed: io::Result<T>) -> io::Result<T> {
    parsed.map_err(|error| invalid(error.to_string().escape_debug().to_string()))
}

/// A field that was left blank is zero.
fn optional_field<T: Default>(bytes: &[u8], parsed: io::Result<T>) -> io::Result<T> {
    if bytes.iter().all(|byte| matches!(byte, 0 | b' ')) {
        Ok(T::default())
    } else {
        field(parsed)
    }
}

fn number(text: &[u8]) -> io::Result<u64> {
    let parsed = str::from_utf8(text).ok().and_then(|text| text.parse().ok());
    parsed.ok_or_else(|| {
        invalid(format!(
            "\"{}\" in a tar header is not a number",
            text.escape_ascii()
        ))
    })
}

/// Decimal seconds, perhaps negative, perhaps with a fraction.
fn time(text: &[u8]) -> io::Result<Time> {
    let (negative, digits) = text
        .strip_prefix(b"-")
        .map_or((false, text), |digits| (true, digits));
    let mut parts = digits.splitn(2, |byte| *byte == b'.');
    let seconds = number(parts.next().unwrap_or_default())?.min(i64::MAX as u64) as i64;
    let fraction: Vec<u8> = parts
        .next()
        .unwrap_or_default()
        .iter()
        .copied()
        .chain([b'0'; 9])
        .take(9)
        .collect();
    Ok(match (negative, number(&fraction)? as u32) {
        (false, nanoseconds) => Time {
            seconds,
            nanoseconds,
        },
        (true, 0) => Time {
            seconds: -seconds,
            nanoseconds: 0,
        },
        (true, nanoseconds) => Time {
            seconds: -seconds - 1,
            nanoseconds: 1_000_000_000 - nanoseconds,
        },
    })
}
