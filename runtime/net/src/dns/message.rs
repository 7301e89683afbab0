//! What a filtering forwarder needs of DNS messages. Both sides are untrusted.

use std::net::Ipv4Addr;

use aenv_model::is_name_byte;
use hickory_proto::op::{
    Edns, Header, Message, MessageType, OpCode, Query as Question, ResponseCode,
};
use hickory_proto::rr::{DNSClass, Name, RData, Record, RecordType};
use hickory_proto::serialize::binary::{BinDecodable, BinDecoder, BinEncodable};

/// The largest UDP answer that we ask for: one that needs no fragments on any path.
pub const MAX_UDP_LEN: u16 = 1232;

const HEADER_LEN: usize = 12;
const OWN_TTL_SECONDS: u32 = 600;

pub struct Query {
    id: u16,
    /// In the guest's own upper and lower case.
    question: Question,
    /// In lower case, with no final dot.
    pub name: String,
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

/// Reads a message's header and its question. `None` unless it has one question, with no pointer in it.
fn read_start(decoder: &mut BinDecoder) -> Option<(Header, Question)> {
    let header = Header::read(decoder).ok()?;
    let question = Question::read(decoder).ok()?;
    let is_spelt_out = decoder.index() == HEADER_LEN + question.to_bytes().ok()?.len();
    (header.counts.queries == 1 && is_spelt_out).then_some((header, question))
}

/// In lower case. A byte that no host name has, a dot inside a label included, becomes `?`.
fn text(name: &Name) -> String {
    let plain = |byte: &u8| {
        if is_name_byte(*byte) {
            char::from(byte.to_ascii_lowercase())
        } else {
            '?'
        }
    };
    name.iter()
        .map(|label| label.iter().map(plain).collect())
        .collect::<Vec<String>>()
        .join(".")
}

impl Query {
    /// `None` for anything but one ordinary question.
    pub fn parse(message: &[u8]) -> Option<Self> {
        let mut decoder = BinDecoder::new(message);
        let (Header { metadata, counts }, question) = read_start(&mut decoder)?;
        let name = text(&question.name);
        let is_query =
            metadata.message_type == MessageType::Query && metadata.op_code == OpCode::Query;
        if !is_query || question.query_class != DNSClass::IN || name.contains('?') {
            return None;
        }
        let offers_room = |record: Record| {
            record.record_type() == RecordType::OPT && u16::from(record.dns_class) >= MAX_UDP_LEN
        };
        let takes_large_answers =
            counts.additionals > 0 && Record::read(&mut decoder).is_ok_and(offers_room);
        Some(Self {
            id: metadata.id,
            question,
            name,
            takes_large_answers,
        })
    }

    pub fn kind(&self) -> RecordType {
        self.question.query_type
    }

    /// A response with no records.
    pub fn reply(&self, code: ResponseCode) -> Vec<u8> {
        encode(&self.response(code))
    }

    /// For a name that has this address, and no record of another type.
    pub fn reply_with(&self, address: Ipv4Addr) -> Vec<u8> {
        let mut message = self.response(ResponseCode::NoError);
        if self.kind() == RecordType::A {
            let name = self.question.name.clone();
            let data = RData::A(address.into());
            message.add_answer(Record::from_rdata(name, OWN_TTL_SECONDS, data));
        }
        encode(&message)
    }

    fn response(&self, code: ResponseCode) -> Message {
        let mut message = Message::error_msg(self.id, OpCode::Query, code);
        message.metadata.recursion_desired = true;
        message.metadata.recursion_available = true;
        message.add_query(self.question.clone());
        message
    }

    /// The query to send on. Nothing of the guest's is in it but the name and the type.
    pub fn forwarded(&self, id: u16) -> Vec<u8> {
        let mut message = Message::new(id, MessageType::Query, OpCode::Query);
        message.metadata.recursion_desired = true;
        message.add_query(Question::query(
            self.question.name.to_lowercase(),
            self.kind(),
        ));
        if self.takes_large_answers {
            message
                .edns
                .insert(Edns::new())
                .set_max_payload(MAX_UDP_LEN);
        }
        encode(&message)
    }

    /// `None` unless `message` is a well-formed answer to `forwarded(id)`.
    pub fn read_answer(&self, id: u16, message: &[u8]) -> Option<Answer> {
        let mut decoder = BinDecoder::new(message);
        let (Header { metadata, counts }, question) = read_start(&mut decoder)?;
        if metadata.id != id
            || metadata.message_type != MessageType::Response
            || question != self.question
        {
            return None;
        }
        // The records stay as they came: encoding them again could make the answer longer than the guest takes.
        let asked = self.question.to_bytes().ok()?;
        let bytes = [
            &self.id.to_be_bytes(),
            &message[2..HEADER_LEN],
            &asked,
            &message[decoder.index()..],
        ]
        .concat();
        let failed = !matches!(
            metadata.response_code,
            ResponseCode::NoError | ResponseCode::NXDomain
        );
        let mut answer = Answer {
            bytes,
            failed,
            addresses: Vec::new(),
            aliases: Vec::new(),
        };
        for _ in 0..counts.answers {
            let Ok(record) = Record::read(&mut decoder) else {
                return metadata.truncation.then_some(answer);
            };
            match &record.data {
                RData::A(address) => answer.addresses.push((address.0, record.ttl)),
                RData::CNAME(alias) => answer.aliases.push(text(&alias.0)),
                _ => {}
            }
        }
        Some(answer)
    }
}

/// A question that has been read can be written, so this is never empty.
fn encode(message: &Message) -> Vec<u8> {
    message.to_vec().unwrap_or_default()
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
        assert_eq!(
            query.forwarded(7),
            b"\0\x07\x01\0\0\x01\0\0\0\0\0\0\x03www\x01a\x03org\0\0\x01\0\x01"
        );
    }

    #[test]
    fn an_answer_gives_its_addresses_and_aliases_and_mirrors_the_query() {
        let query = Query::parse(QUERY).unwrap();
        let answer = query.read_answer(7, ANSWER).unwrap();
        assert_eq!(answer.addresses, [(Ipv4Addr::new(203, 0, 113, 7), 30)]);
        assert_eq!(answer.aliases, ["cdn.a.org"]);
        assert_eq!(
            (&answer.bytes[..2], &answer.bytes[12..QUERY.len()]),
            (&QUERY[..2], &QUERY[12..])
        );
        assert!(query.read_answer(8, ANSWER).is_none());
    }

    #[test]
    fn odd_names_are_not_questions() {
        for name in [
            &b"\x05a.org\0"[..],
            b"\xc0\x0c",
            b"\x01a\xc0\x0c",
            b"\x01a\xc0\x04",
            b"\x03a b\0",
        ] {
            assert!(
                Query::parse(&[&QUERY[..12], name, b"\0\x01\0\x01"].concat()).is_none(),
                "{name:?}"
            );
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
