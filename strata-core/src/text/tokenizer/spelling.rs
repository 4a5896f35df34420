//! How a vocabulary writes the bytes of its ordinary tokens.

/// SentencePiece's sign for a space.
pub(super) const METASPACE: char = '▁';

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Spelling {
    /// One printable character for each byte.
    ByteLevel,
    /// The text itself, with [`METASPACE`] for a space. `<0xHH>` is a byte of a character that has no token.
    SentencePiece,
}

/// A byte is spelled as itself if it is printable, and else as a character from U+0100 on.
const fn code_point(byte: u8) -> u32 {
    let code = byte as u32;
    match byte {
        0x00..=0x20 => 0x100 + code,
        0x7F..=0xA0 => 0x121 + code - 0x7F,
        0xAD => 0x143,
        _ => code,
    }
}

/// The inverse of [`code_point`].
const BYTES: [Option<u8>; 0x144] = {
    let mut bytes = [None; 0x144];
    let mut byte = 0;
    while byte < 256 {
        bytes[code_point(byte as u8) as usize] = Some(byte as u8);
        byte += 1;
    }
    bytes
};

pub(in crate::text) fn byte_name(byte: u8) -> String {
    char::from_u32(code_point(byte)).into_iter().collect()
}

/// The byte in `<0xHH>`.
pub(super) fn fallback_byte(name: &str) -> Option<u8> {
    let digits = name.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

impl Spelling {
    /// Appends the bytes that a token's name stands for.
    pub fn append_bytes(self, name: &str, out: &mut Vec<u8>) {
        if let Some(byte) = fallback_byte(name).filter(|_| self == Self::SentencePiece) {
            return out.push(byte);
        }
        for character in name.chars() {
            match (self, BYTES.get(character as usize)) {
                (Self::ByteLevel, Some(&Some(byte))) => out.push(byte),
                (Self::SentencePiece, _) if character == METASPACE => out.push(b' '),
                _ => out.extend(character.encode_utf8(&mut [0; 4]).as_bytes()),
            }
        }
    }
}
