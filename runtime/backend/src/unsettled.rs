/// A capture would have lost a TCP connection. Another, with [`crate::CaptureOptions::settle`], may not.
#[derive(Clone, Copy, Debug)]
pub enum Unsettled {
    Unaccepted { port: u16 },
    Unsent { port: u16 },
}

impl std::fmt::Display for Unsettled {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Unaccepted { port } => write!(
                f,
                "the program that listens on port {port} has a connection that it has not accepted"
            ),
            Self::Unsent { port } => write!(
                f,
                "a connection of port {port} was closed with bytes that its other end has not read"
            ),
        }?;
        f.write_str(", which a container's capture cannot keep. Try again later")
    }
}

impl std::error::Error for Unsettled {}
