//! Finds the ends of messages in a stream of JSON objects that has no other framing.

use crate::Error;

/// Far more than the snapshot of a switch with every OpenFlow port of a bridge in use.
const MAX_MESSAGE: usize = 64 << 20;
/// The protocol itself nests about ten deep.
const MAX_DEPTH: usize = 32;
const IDLE_CAPACITY: usize = 32 << 10;

/// Looks at each byte once, however the stream is cut.
#[derive(Default)]
pub(crate) struct Framer {
    buffer: Vec<u8>,
    /// Where the current message starts.
    start: usize,
    scanned: usize,
    depth: usize,
    place: Place,
}

#[derive(Clone, Copy, Default)]
enum Place {
    #[default]
    Structure,
    String,
    Escape,
}

impl Framer {
    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// The next whole message. After an error the stream is beyond repair.
    pub fn next(&mut self) -> Result<Option<&[u8]>, Error> {
        while let Some(&byte) = self.buffer.get(self.scanned) {
            self.scanned += 1;
            if self.scanned - self.start > MAX_MESSAGE {
                let limit = MAX_MESSAGE >> 20;
                return Err(Error::protocol(format!("a message of over {limit} MiB")));
            }
            match (self.place, byte) {
                (Place::Escape, _) => self.place = Place::String,
                (Place::String, b'\\') => self.place = Place::Escape,
                (Place::String, b'"') => self.place = Place::Structure,
                (Place::String, _) => {}
                _ if self.depth == 0 && byte.is_ascii_whitespace() => self.start = self.scanned,
                _ if self.depth == 0 && byte != b'{' => {
                    return Err(Error::protocol("a message that is not a JSON object"));
                }
                (_, b'"') => self.place = Place::String,
                (_, b'{' | b'[') if self.depth == MAX_DEPTH => {
                    return Err(Error::protocol("a message that nests too deeply"));
                }
                (_, b'{' | b'[') => self.depth += 1,
                (_, b'}' | b']') => {
                    self.depth -= 1;
                    if self.depth == 0 {
                        let start = std::mem::replace(&mut self.start, self.scanned);
                        return Ok(Some(&self.buffer[start..self.scanned]));
                    }
                }
                _ => {}
            }
        }
        if self.start > 0 {
            self.buffer.drain(..self.start);
            self.buffer.shrink_to(IDLE_CAPACITY);
            self.scanned -= self.start;
            self.start = 0;
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests;
