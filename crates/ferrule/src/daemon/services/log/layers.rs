//! A frame as the stock agent's lines show it: each header with its fields in the order of their
//! names, and what is left as a Python bytes literal. All of it is printable ASCII.

use std::fmt::{self, Display, Write};
use std::net::{Ipv4Addr, Ipv6Addr};

/// What a header says comes next.
#[derive(Clone, Copy)]
enum Next {
    Ethernet,
    Ethertype(u16),
    Protocol(u8),
    Data,
}

type Layer = Option<(String, Next)>;

pub(super) fn describe(frame: &[u8]) -> String {
    let (mut rest, mut next, mut layers) = (Reader(frame), Next::Ethernet, Vec::new());
    // Zeros are taken for padding.
    while rest.0.iter().any(|&byte| byte != 0) {
        let before = rest.0;
        let Some((text, after)) = layer(next, &mut rest) else {
            layers.push(Bytes(before).to_string());
            break;
        };
        layers.push(text);
        next = after;
    }
    layers.join(", ")
}

/// `None` if it is cut short or of no known kind.
fn layer(kind: Next, bytes: &mut Reader<'_>) -> Layer {
    match kind {
        Next::Ethernet => {
            let (dst, src, ethertype) = (bytes.mac()?, bytes.mac()?, bytes.u16()?);
            let text = format!("ethernet(dst='{dst}',ethertype={ethertype},src='{src}')");
            Some((text, Next::Ethertype(ethertype)))
        }
        Next::Ethertype(0x8100) => {
            let (tag, ethertype) = (bytes.u16()?, bytes.u16()?);
            let (pcp, cfi, vid) = (tag >> 13, tag >> 12 & 1, tag & 0xfff);
            let text = format!("vlan(cfi={cfi},ethertype={ethertype},pcp={pcp},vid={vid})");
            Some((text, Next::Ethertype(ethertype)))
        }
        Next::Ethertype(0x0806) => arp(bytes),
        Next::Ethertype(0x0800) => ipv4(bytes),
        Next::Ethertype(0x86dd) => ipv6(bytes),
        Next::Protocol(1) => icmp(bytes, false),
        Next::Protocol(58) => icmp(bytes, true),
        Next::Protocol(6) => tcp(bytes),
        Next::Protocol(17) => {
            let [src, dst, length, csum] = [bytes.u16()?, bytes.u16()?, bytes.u16()?, bytes.u16()?];
            let text =
                format!("udp(csum={csum},dst_port={dst},src_port={src},total_length={length})");
            Some((text, Next::Data))
        }
        Next::Protocol(132) => {
            let (src, dst, vtag, csum) = (bytes.u16()?, bytes.u16()?, bytes.u32()?, bytes.u32()?);
            let text =
                format!("sctp(chunks=[],csum={csum},dst_port={dst},src_port={src},vtag={vtag})");
            Some((text, Next::Data))
        }
        Next::Ethertype(_) | Next::Protocol(_) | Next::Data => None,
    }
}

fn arp(bytes: &mut Reader<'_>) -> Layer {
    let (hwtype, proto) = (bytes.u16()?, bytes.u16()?);
    let ([hlen, plen], opcode) = (bytes.array()?, bytes.u16()?);
    let (src_mac, src_ip) = (bytes.mac()?, Ipv4Addr::from(bytes.u32()?));
    let (dst_mac, dst_ip) = (bytes.mac()?, Ipv4Addr::from(bytes.u32()?));
    let text = format!(
        "arp(dst_ip='{dst_ip}',dst_mac='{dst_mac}',hlen={hlen},hwtype={hwtype},opcode={opcode},\
         plen={plen},proto={proto},src_ip='{src_ip}',src_mac='{src_mac}')"
    );
    Some((text, Next::Data))
}

fn ipv4(bytes: &mut Reader<'_>) -> Layer {
    let [first, tos] = bytes.array()?;
    let (length, id, fragment) = (bytes.u16()?, bytes.u16()?, bytes.u16()?);
    let ([ttl, proto], csum) = (bytes.array()?, bytes.u16()?);
    let (src, dst) = (Ipv4Addr::from(bytes.u32()?), Ipv4Addr::from(bytes.u32()?));
    let (version, words) = (first >> 4, usize::from(first & 0xf));
    let option = or_none(bytes.take(4 * words.saturating_sub(5))?);
    bytes.cut(usize::from(length).saturating_sub(4 * words));
    let (flags, offset) = (fragment >> 13, fragment & 0x1fff);
    let text = format!(
        "ipv4(csum={csum},dst='{dst}',flags={flags},header_length={words},identification={id},\
         offset={offset},option={option},proto={proto},src='{src}',tos={tos},\
         total_length={length},ttl={ttl},version={version})"
    );
    Some((text, after_fragment(offset, proto)))
}

/// A later fragment has no ports, whatever its data may look like.
fn after_fragment(offset: u16, protocol: u8) -> Next {
    match offset {
        0 => Next::Protocol(protocol),
        _ => Next::Data,
    }
}

fn ipv6(bytes: &mut Reader<'_>) -> Layer {
    let (first, length, [nxt, hop_limit]) = (bytes.u32()?, bytes.u16()?, bytes.array()?);
    let [src, dst] = [bytes.array::<16>()?, bytes.array()?].map(Ipv6Addr::from);
    bytes.cut(length.into());
    let (mut next, mut extensions) = (Next::Protocol(nxt), Vec::new());
    loop {
        let mut ahead = Reader(bytes.0);
        let Some((text, after)) = extension(next, &mut ahead) else {
            break;
        };
        (*bytes, next) = (ahead, after);
        extensions.push(text);
    }
    let (version, class, label) = (first >> 28, first >> 20 & 0xff, first & 0xf_ffff);
    let text = format!(
        "ipv6(dst='{dst}',ext_hdrs=[{}],flow_label={label},hop_limit={hop_limit},nxt={nxt},\
         payload_length={length},src='{src}',traffic_class={class},version={version})",
        extensions.join(", ")
    );
    Some((text, next))
}

fn extension(kind: Next, bytes: &mut Reader<'_>) -> Layer {
    let [nxt, size] = bytes.array()?;
    let name = match kind {
        Next::Protocol(0) => "hop_opts",
        Next::Protocol(60) => "dst_opts",
        Next::Protocol(44) => {
            let (place, id) = (bytes.u16()?, bytes.u32()?);
            let (offset, more) = (place >> 3, place & 1);
            let text = format!("fragment(id_={id},more={more},nxt={nxt},offset={offset})");
            return Some((text, after_fragment(offset, nxt)));
        }
        _ => return None,
    };
    let (mut body, mut options) = (Reader(bytes.take(6 + 8 * usize::from(size))?), Vec::new());
    while let Some([kind]) = body.array() {
        if kind == 0 {
            options.push("option(data=None,len_=-1,type_=0)".into());
            continue;
        }
        let [length] = body.array()?;
        let data = Bytes(body.take(length.into())?);
        options.push(format!("option(data={data},len_={length},type_={kind})"));
    }
    let text = format!(
        "{name}(data=[{}],nxt={nxt},size={size})",
        options.join(", ")
    );
    Some((text, Next::Protocol(nxt)))
}

fn icmp(bytes: &mut Reader<'_>, is_v6: bool) -> Layer {
    let ([kind, code], csum) = (bytes.array()?, bytes.u16()?);
    let body = std::mem::take(&mut bytes.0);
    let data = match (is_v6, kind, body) {
        (false, 0 | 8, &[a, b, c, d, ref data @ ..])
        | (true, 128 | 129, &[a, b, c, d, ref data @ ..]) => {
            let [id, seq] = [[a, b], [c, d]].map(u16::from_be_bytes);
            format!("echo(data={},id={id},seq={seq})", or_none(data))
        }
        (false, 3, &[_, words, c, d, ref data @ ..]) => {
            let (data, mtu) = (or_none(data), u16::from_be_bytes([c, d]));
            format!("dest_unreach(data={data},data_len={words},mtu={mtu})")
        }
        (false, 11, &[_, words, _, _, ref data @ ..]) => {
            format!("TimeExceeded(data={},data_len={words})", or_none(data))
        }
        _ => Bytes(body).to_string(),
    };
    let (name, key) = if is_v6 {
        ("icmpv6", "type_")
    } else {
        ("icmp", "type")
    };
    let text = format!("{name}(code={code},csum={csum},data={data},{key}={kind})");
    Some((text, Next::Data))
}

fn tcp(bytes: &mut Reader<'_>) -> Layer {
    let (src, dst, seq, ack) = (bytes.u16()?, bytes.u16()?, bytes.u32()?, bytes.u32()?);
    let [offset, bits] = bytes.array()?;
    let (offset, bits) = (usize::from(offset >> 4), bits & 0x3f);
    let (window, csum, urgent) = (bytes.u16()?, bytes.u16()?, bytes.u16()?);
    let options = bytes.take((4 * offset.saturating_sub(5)).min(bytes.0.len()))?;
    let option = tcp_options(Reader(options)).unwrap_or_else(|| or_none(options));
    let text = format!(
        "tcp(ack={ack},bits={bits},csum={csum},dst_port={dst},offset={offset},option={option},\
         seq={seq},src_port={src},urgent={urgent},window_size={window})"
    );
    Some((text, Next::Data))
}

/// `None` if there are none, or they make no sense.
fn tcp_options(mut bytes: Reader<'_>) -> Option<String> {
    let mut options = Vec::new();
    while let Some([kind]) = bytes.array() {
        let [length] = if kind < 2 { [1] } else { bytes.array()? };
        let mut body =
            Reader(bytes.take(usize::from(length).checked_sub(1 + usize::from(kind > 1))?)?);
        let head = format!("kind={kind},length={length}");
        options.push(match kind {
            0 => format!("TCPOptionEndOfOptionList({head})"),
            1 => format!("TCPOptionNoOperation({head})"),
            2 => format!(
                "TCPOptionMaximumSegmentSize({head},max_seg_size={})",
                body.u16()?
            ),
            3 => format!("TCPOptionWindowScale({head},shift_cnt={})", body.0.first()?),
            4 => format!("TCPOptionSACKPermitted({head})"),
            5 => {
                let blocks = Vec::from_iter(std::iter::from_fn(|| body.u32().zip(body.u32())));
                format!("TCPOptionSACK(blocks={blocks:?},{head})")
            }
            8 => {
                let (value, echo) = (body.u32()?, body.u32()?);
                format!("TCPOptionTimestamps({head},ts_ecr={echo},ts_val={value})")
            }
            _ => format!("TCPOptionUnknown({head},value={})", Bytes(body.0)),
        });
    }
    (!options.is_empty()).then(|| format!("[{}]", options.join(", ")))
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    /// Leaves out what lies beyond a packet's own length.
    fn cut(&mut self, length: usize) {
        self.0 = self.0.get(..length).unwrap_or(self.0);
    }

    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N)?.try_into().ok()
    }

    fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_be_bytes)
    }

    fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_be_bytes)
    }

    fn mac(&mut self) -> Option<String> {
        let [a, b, c, d, e, f] = self.array()?;
        Some(format!("{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{f:02x}"))
    }
}

fn or_none(bytes: &[u8]) -> String {
    match bytes {
        [] => "None".into(),
        _ => Bytes(bytes).to_string(),
    }
}

struct Bytes<'a>(&'a [u8]);

impl Display for Bytes<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_plainer = self.0.contains(&b'\'') && !self.0.contains(&b'"');
        let quote = if is_plainer { '"' } else { '\'' };
        write!(f, "b{quote}")?;
        for &byte in self.0 {
            match char::from(byte) {
                other @ ('"' | '\'') if other != quote => f.write_char(other)?,
                _ => byte.escape_ascii().fmt(f)?,
            }
        }
        f.write_char(quote)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Frames in hex, each followed by what the stock agent's packet library makes of it.
    const RECORDED: &str = include_str!("recorded.txt");

    fn recorded() -> impl Iterator<Item = (Vec<u8>, &'static str)> {
        RECORDED.lines().map(|line| {
            let (hex, text) = line.split_once(' ').unwrap();
            (
                data_encoding::HEXLOWER.decode(hex.as_bytes()).unwrap(),
                text,
            )
        })
    }

    #[test]
    fn a_frame_reads_as_in_the_stock_agents_lines() {
        assert!(recorded().count() > 20);
        for (frame, text) in recorded() {
            assert_eq!(describe(&frame), text);
        }
    }

    #[test]
    fn no_frame_gives_anything_but_printable_text() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (frame, _) in recorded() {
            for _ in 0..1000 {
                let mut frame = frame.clone();
                for _ in 0..rng.usize(..6) {
                    let place = rng.usize(..frame.len());
                    frame[place] = rng.u8(..);
                }
                frame.truncate(rng.usize(..2 * frame.len()));
                let text = describe(&frame);
                assert!(text.bytes().all(|it| (b' '..=b'~').contains(&it)), "{text}");
            }
        }
    }
}
