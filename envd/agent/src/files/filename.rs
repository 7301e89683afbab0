//! The name that a client meant by a multipart `filename`.
//!
//! Clients escape a name in one of three ways, and only the boundary that they chose tells which.

/// How a client writes the characters that a quoted header value cannot hold.
#[derive(Clone, Copy, PartialEq)]
pub enum Escaping {
    /// Browsers, JavaScript's `FormData` and curl: `%22`, `%0A` and `%0D`, and a backslash as it is.
    Html,
    /// Python's httpx: `%22`, every control character but escape likewise, and a backslash twice.
    Httpx,
    /// Anything else: a backslash before a quote or a backslash, and otherwise as in HTML.
    Mime,
}

impl Escaping {
    pub fn of_boundary(boundary: &str) -> Self {
        if boundary.starts_with('-') {
            Self::Html
        } else if boundary.len() == 32 && boundary.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            Self::Httpx
        } else {
            Self::Mime
        }
    }

    /// From a `Content-Disposition` header, if that has a quoted `filename`.
    pub fn filename(self, disposition: &str) -> Option<String> {
        let mut rest = disposition.split_once("filename=\"")?.1;
        let mut name = String::new();
        while !rest.starts_with('"') {
            let (character, length) = match self.escape_at(rest) {
                Some(escape) => escape,
                None => rest.chars().next().map(|plain| (plain, plain.len_utf8()))?,
            };
            name.push(character);
            rest = &rest[length..];
        }
        Some(name)
    }

    /// The character that the text begins by escaping, and the escape's length. Others, such as `%20`, are plain text.
    fn escape_at(self, text: &str) -> Option<(char, usize)> {
        match *text.as_bytes() {
            [b'\\', byte @ (b'\\' | b'"'), ..] if self != Self::Html => Some((byte.into(), 2)),
            [
                b'%',
                high @ b'0'..=b'2',
                low @ (b'0'..=b'9' | b'A'..=b'F'),
                ..,
            ] => {
                let byte = (high - b'0') * 16 + char::from(low).to_digit(16)? as u8;
                let by_all = matches!(byte, b'"' | b'\n' | b'\r');
                let by_httpx = matches!(byte, 0x01..=0x1a | 0x1c..=0x1f);
                (by_all || self == Self::Httpx && by_httpx).then_some((byte.into(), 3))
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_client_has_only_its_own_escapes_undone() {
        let undici = "----formdata-undici-012345678901";
        let httpx = "0a".repeat(16);
        let go = "0a".repeat(30);
        for (boundary, sent, meant) in [
            (undici, r"é%22%0A%09%20\\b\", "é\"\n%09%20\\\\b\\"),
            (
                &httpx,
                r"é%22%0A%09%20%0a%00%1B%\\",
                "é\"\n\t%20%0a%00%1B%\\",
            ),
            (&go, r#"a\"%09\\\b"#, "a\"%09\\\\b"),
        ] {
            let header = format!("form-data; name=\"file\"; filename=\"{sent}\"; more=\"x\"");
            assert_eq!(
                Escaping::of_boundary(boundary).filename(&header).as_deref(),
                Some(meant)
            );
        }
        assert_eq!(
            Escaping::Mime.filename("form-data; filename=\"unended"),
            None
        );
    }
}
