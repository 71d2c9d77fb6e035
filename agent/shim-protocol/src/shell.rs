//! What a tunnel to a shell carries. A message has a head, of its kind and its length, and then a body.

use std::io::{self, Read};

const MAX_BODY: usize = 1 << 20;
pub const HEAD_BYTES: usize = 5;

#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    /// Asks for a terminal of this type.
    Terminal(String),
    Size {
        rows: u16,
        columns: u16,
    },
    /// Starts the process. An empty command is an interactive shell.
    Command(String),
    Input(Vec<u8>),
    EndOfInput,
    Output(Vec<u8>),
    Errors(Vec<u8>),
    Exit(u8),
}

impl Message {
    /// Input, output and errors may have any length. They become as many messages as it takes.
    pub fn encode(&self) -> Vec<u8> {
        match self {
            Self::Terminal(name) => framed(b't', name.as_bytes()),
            Self::Size { rows, columns } => {
                framed(b'w', &[rows.to_be_bytes(), columns.to_be_bytes()].concat())
            }
            Self::Command(command) => framed(b'x', command.as_bytes()),
            Self::Input(bytes) => framed_in_parts(b'i', bytes),
            Self::EndOfInput => framed(b'c', &[]),
            Self::Output(bytes) => framed_in_parts(b'o', bytes),
            Self::Errors(bytes) => framed_in_parts(b'e', bytes),
            Self::Exit(code) => framed(b'q', &[*code]),
        }
    }

    /// Room for the body that follows this head.
    pub fn body_for([_, length @ ..]: [u8; HEAD_BYTES]) -> io::Result<Vec<u8>> {
        match u32::from_be_bytes(length) as usize {
            length @ ..=MAX_BODY => Ok(vec![0; length]),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    pub fn decode([kind, ..]: [u8; HEAD_BYTES], body: Vec<u8>) -> io::Result<Self> {
        Ok(match (kind, &body[..]) {
            (b't', name) => Self::Terminal(String::from_utf8_lossy(name).into()),
            (b'w', &[a, b, c, d]) => Self::Size {
                rows: u16::from_be_bytes([a, b]),
                columns: u16::from_be_bytes([c, d]),
            },
            (b'x', command) => Self::Command(String::from_utf8_lossy(command).into()),
            (b'i', _) => Self::Input(body),
            (b'c', _) => Self::EndOfInput,
            (b'o', _) => Self::Output(body),
            (b'e', _) => Self::Errors(body),
            (b'q', &[code]) => Self::Exit(code),
            _ => return Err(io::ErrorKind::InvalidData.into()),
        })
    }

    pub fn read(from: &mut impl Read) -> io::Result<Self> {
        let mut head = [0; HEAD_BYTES];
        from.read_exact(&mut head)?;
        let mut body = Self::body_for(head)?;
        from.read_exact(&mut body)?;
        Self::decode(head, body)
    }
}

fn framed(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind][..], &(body.len() as u32).to_be_bytes(), body].concat()
}

fn framed_in_parts(kind: u8, bytes: &[u8]) -> Vec<u8> {
    let parts: Vec<_> = bytes
        .chunks(MAX_BODY)
        .map(|part| framed(kind, part))
        .collect();
    parts.concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_are_those_of_release_0_1_0() {
        let cases: [(Message, &[u8]); 8] = [
            (Message::Terminal("xterm".into()), b"t\0\0\0\x05xterm"),
            (
                Message::Size {
                    rows: 24,
                    columns: 300,
                },
                b"w\0\0\0\x04\0\x18\x01\x2c",
            ),
            (Message::Command("ls".into()), b"x\0\0\0\x02ls"),
            (Message::Input(b"in".into()), b"i\0\0\0\x02in"),
            (Message::EndOfInput, b"c\0\0\0\0"),
            (Message::Output(b"out".into()), b"o\0\0\0\x03out"),
            (Message::Errors(b"\xff".into()), b"e\0\0\0\x01\xff"),
            (Message::Exit(127), b"q\0\0\0\x01\x7f"),
        ];
        for (message, mut bytes) in cases {
            assert_eq!(message.encode(), bytes);
            assert_eq!(Message::read(&mut bytes).unwrap(), message);
        }
    }

    #[test]
    fn more_bytes_than_a_message_holds_arrive_in_several() {
        let sent: Vec<u8> = (0..2 * MAX_BODY + 1).map(|at| (at % 251) as u8).collect();
        for kind in [Message::Input, Message::Output, Message::Errors] {
            let encoded = kind(sent.clone()).encode();
            let mut unread = &encoded[..];
            for part in sent.chunks(MAX_BODY) {
                assert!(Message::read(&mut unread).unwrap() == kind(part.into()));
            }
            assert!(unread.is_empty());
        }
    }
}
