//! The little of the DNS wire format that a filtering forwarder needs. Both sides are untrusted.

use std::net::Ipv4Addr;

use crate::rules::is_name_byte;

pub const TYPE_AAAA: u16 = 28;
/// The largest UDP answer that we ask for: one that needs no fragments on any path.
pub const MAX_UDP_LEN: u16 = 1232;

const TYPE_A: u16 = 1;
const TYPE_CNAME: u16 = 5;
const TYPE_OPT: u16 = 41;
const CLASS_INTERNET: u16 = 1;
const HEADER_LEN: usize = 12;
const MAX_NAME_LEN: usize = 255;
const IS_RESPONSE: u16 = 0x8000;
const OPCODE: u16 = 0x7800;
const TRUNCATED: u16 = 0x0200;
const RECURSION_DESIRED: u16 = 0x0100;
const RECURSION_AVAILABLE: u16 = 0x0080;
const RESPONSE_CODE: u16 = 0x000f;

#[derive(Clone, Copy)]
pub enum Code {
    NoError = 0,
    ServerFailure = 2,
    NoSuchName = 3,
}

pub struct Query {
    id: u16,
    /// As the guest wrote it.
    question: Vec<u8>,
    /// In lower case, with no final dot.
    pub name: String,
    pub kind: u16,
    takes_large_answers: bool,
}

/// An upstream server's answer.
pub struct Answer {
    /// Ready for the guest.
    pub bytes: Vec<u8>,
    /// The server could not tell, and another might.
    pub failed: bool,
    /// Each with its time to live in seconds.
    pub addresses: Vec<(Ipv4Addr, u32)>,
    /// The targets of CNAME records.
    pub aliases: Vec<String>,
}

impl Query {
    /// `None` for anything but one ordinary question.
    pub fn parse(message: &[u8]) -> Option<Self> {
        let mut reader = Reader { message, at: 0 };
        let [id, flags, questions, _, _, extras] = reader.header()?;
        let name = reader.name()?;
        let (kind, class) = (reader.u16()?, reader.u16()?);
        let question = message.get(HEADER_LEN..reader.at)?.to_vec();
        let is_plain = !name.contains('?') && question.eq_ignore_ascii_case(&encode(&name, kind));
        let takes_large_answers =
            extras > 0 && reader.record().is_some_and(|record| record.kind == TYPE_OPT && record.class >= MAX_UDP_LEN);
        (flags & (IS_RESPONSE | OPCODE) == 0 && questions == 1 && class == CLASS_INTERNET && is_plain).then_some(Self {
            id,
            question,
            name,
            kind,
            takes_large_answers,
        })
    }

    /// A response with no records.
    pub fn reply(&self, code: Code) -> Vec<u8> {
        let flags = IS_RESPONSE | RECURSION_DESIRED | RECURSION_AVAILABLE | code as u16;
        [words(&[self.id, flags, 1, 0, 0, 0]), self.question.clone()].concat()
    }

    /// The query to send on. Nothing of the guest's is in it but the name and the type.
    pub fn forwarded(&self, id: u16) -> Vec<u8> {
        let mut message = words(&[id, RECURSION_DESIRED, 1, 0, 0, self.takes_large_answers.into()]);
        message.extend(encode(&self.name, self.kind));
        if self.takes_large_answers {
            message.push(0);
            message.extend(words(&[TYPE_OPT, MAX_UDP_LEN, 0, 0, 0]));
        }
        message
    }

    /// `None` unless `message` is a well-formed answer to `forwarded(id)`.
    pub fn read_answer(&self, id: u16, message: &[u8]) -> Option<Answer> {
        let mut reader = Reader { message, at: 0 };
        let [answered_id, flags, questions, records, _, _] = reader.header()?;
        let question = reader.take(self.question.len())?;
        let expected = encode(&self.name, self.kind);
        if answered_id != id || flags & IS_RESPONSE == 0 || questions != 1 || !question.eq_ignore_ascii_case(&expected)
        {
            return None;
        }
        let bytes = [&self.id.to_be_bytes(), &message[2..HEADER_LEN], &self.question, &message[reader.at..]].concat();
        let failed = ![Code::NoError as u16, Code::NoSuchName as u16].contains(&(flags & RESPONSE_CODE));
        let mut answer = Answer { bytes, failed, addresses: Vec::new(), aliases: Vec::new() };
        for _ in 0..records {
            let Some(mut record) = reader.record() else { return (flags & TRUNCATED != 0).then_some(answer) };
            match record.kind {
                TYPE_A => answer.addresses.push((Ipv4Addr::from_bits(record.data.u32()?), record.ttl)),
                TYPE_CNAME => answer.aliases.push(record.data.name()?),
                _ => {}
            }
        }
        Some(answer)
    }
}

fn words(words: &[u16]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

/// A question in wire form.
fn encode(name: &str, kind: u16) -> Vec<u8> {
    let labels = name.split_terminator('.').flat_map(|label| std::iter::once(label.len() as u8).chain(label.bytes()));
    labels.chain([0]).chain(words(&[kind, CLASS_INTERNET])).collect()
}

struct Record<'a> {
    kind: u16,
    class: u16,
    ttl: u32,
    data: Reader<'a>,
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    message: &'a [u8],
    at: usize,
}

impl<'a> Reader<'a> {
    fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        let bytes = self.message.get(self.at..self.at + length)?;
        self.at += length;
        Some(bytes)
    }

    fn u16(&mut self) -> Option<u16> {
        Some(u16::from_be_bytes(*self.take(2)?.first_chunk()?))
    }

    fn u32(&mut self) -> Option<u32> {
        Some(u32::from_be_bytes(*self.take(4)?.first_chunk()?))
    }

    fn header(&mut self) -> Option<[u16; 6]> {
        Some([self.u16()?, self.u16()?, self.u16()?, self.u16()?, self.u16()?, self.u16()?])
    }

    /// In lower case. A byte that no host name has, a dot inside a label included, becomes `?`.
    fn name(&mut self) -> Option<String> {
        let (mut name, mut cursor, mut end) = (String::new(), *self, None);
        // The bound is what ends a loop of pointers.
        for _ in 0..MAX_NAME_LEN {
            match cursor.take(1)?[0] {
                0 => {
                    self.at = end.unwrap_or(cursor.at);
                    name.pop();
                    return Some(name);
                }
                length @ 1..=63 if name.len() + usize::from(length) + 2 <= MAX_NAME_LEN => {
                    let plain =
                        |byte: &u8| if is_name_byte(*byte) { char::from(byte.to_ascii_lowercase()) } else { '?' };
                    name.extend(cursor.take(length.into())?.iter().map(plain).chain(['.']));
                }
                high @ 0xc0.. => {
                    let target = u16::from_be_bytes([high & 0x3f, cursor.take(1)?[0]]);
                    end.get_or_insert(cursor.at);
                    cursor.at = target.into();
                }
                _ => return None,
            }
        }
        None
    }

    fn record(&mut self) -> Option<Record<'a>> {
        self.name()?;
        let (kind, class, ttl, length) = (self.u16()?, self.u16()?, self.u32()?, self.u16()?);
        let at = self.at;
        self.take(length.into())?;
        Some(Record { kind, class, ttl, data: Reader { message: &self.message[..self.at], at } })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const QUERY: &[u8] = b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x03WwW\x01a\x03org\0\0\x01\0\x01";
    /// www.a.org is an alias of cdn.a.org, which is 203.0.113.7.
    const ANSWER: &[u8] = b"\0\x07\x81\x80\0\x01\0\x02\0\0\0\0\x03www\x01a\x03org\0\0\x01\0\x01\
        \xc0\x0c\0\x05\0\x01\0\0\0\x3c\0\x06\x03cdn\xc0\x10\
        \xc0\x27\0\x01\0\x01\0\0\0\x1e\0\x04\xcb\0\x71\x07";

    #[test]
    fn only_the_name_and_type_are_forwarded() {
        let query = Query::parse(&[QUERY, b"a secret"].concat()).unwrap();
        assert_eq!(query.name, "www.a.org");
        assert_eq!(query.forwarded(7), b"\0\x07\x01\0\0\x01\0\0\0\0\0\0\x03www\x01a\x03org\0\0\x01\0\x01");
    }

    #[test]
    fn an_answer_gives_its_addresses_and_aliases_and_mirrors_the_query() {
        let query = Query::parse(QUERY).unwrap();
        let answer = query.read_answer(7, ANSWER).unwrap();
        assert_eq!(answer.addresses, [(Ipv4Addr::new(203, 0, 113, 7), 30)]);
        assert_eq!(answer.aliases, ["cdn.a.org"]);
        assert_eq!((&answer.bytes[..2], &answer.bytes[12..QUERY.len()]), (&QUERY[..2], &QUERY[12..]));
        assert!(query.read_answer(8, ANSWER).is_none());
    }

    #[test]
    fn odd_names_are_not_questions() {
        for name in [&b"\x05a.org\0"[..], b"\xc0\x0c", b"\x01a\xc0\x0c", b"\x01a\xc0\x04", b"\x03a b\0"] {
            assert!(Query::parse(&[&QUERY[..12], name, b"\0\x01\0\x01"].concat()).is_none(), "{name:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 4000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn damaged_messages_are_refused_or_read_consistently(
            damage in prop::collection::vec((0..64_usize, any::<u8>()), 0..4),
            length in 0..120_usize,
        ) {
            let damaged = |message: &[u8]| {
                let mut message = message.to_vec();
                for (at, byte) in &damage {
                    let at = at % message.len();
                    message[at] = *byte;
                }
                message.truncate(length);
                message
            };
            if let Some(query) = Query::parse(&damaged(QUERY)) {
                prop_assert_eq!(&Query::parse(&query.forwarded(1)).unwrap().name, &query.name);
            }
            if let Some(answer) = Query::parse(QUERY).unwrap().read_answer(7, &damaged(ANSWER)) {
                prop_assert_eq!(answer.bytes.len(), length.min(ANSWER.len()));
            }
        }
    }
}
