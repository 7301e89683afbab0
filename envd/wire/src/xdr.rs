//! XDR (RFC 4506), the encoding of calls to the server of volumes, and of its replies.

/// What was to be read is not there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Garbage;

type Result<T> = std::result::Result<T, Garbage>;

/// Borrows from the call, so no length that a guest claims makes it allocate.
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(Garbage)?;
        self.0 = rest;
        Ok(*bytes)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_be_bytes)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_be_bytes)
    }

    pub fn bytes(&mut self) -> Result<&'a [u8]> {
        let len = self.u32()? as usize;
        let (padded, rest) = self
            .0
            .split_at_checked(len.next_multiple_of(4))
            .ok_or(Garbage)?;
        self.0 = rest;
        Ok(&padded[..len])
    }

    pub fn optional<T, E: From<Garbage>>(
        &mut self,
        read: impl FnOnce(&mut Self) -> std::result::Result<T, E>,
    ) -> std::result::Result<Option<T>, E> {
        (self.u32()? != 0).then(|| read(self)).transpose()
    }
}

#[derive(Default)]
pub struct Writer(pub Vec<u8>);

impl Writer {
    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    pub fn u32(&mut self, value: u32) -> &mut Self {
        self.raw(&value.to_be_bytes())
    }

    pub fn u64(&mut self, value: u64) -> &mut Self {
        self.raw(&value.to_be_bytes())
    }

    pub fn bool(&mut self, value: bool) -> &mut Self {
        self.u32(value.into())
    }

    pub fn words(&mut self, values: &[u32]) -> &mut Self {
        values.iter().fold(self, |out, value| out.u32(*value))
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.u32(bytes.len() as u32)
            .raw(bytes)
            .raw(&[0; 3][..bytes.len().next_multiple_of(4) - bytes.len()])
    }
}
