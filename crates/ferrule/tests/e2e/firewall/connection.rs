//! The reference's model of one open connection, whose rules may change under it.

use super::delivery::{Case, SHARED};
use super::findings::Kind;
use super::packet::{DCCP, ICMP, ICMPV6, Packet, SCTP, Step, TCP};
use super::random::Exchange;
use super::reference::{Path, Reference, Verdict};

/// In these, no answer can be the first packet of a connection.
const ONE_SIDED: [u8; 5] = [TCP, SCTP, DCCP, ICMP, ICMPV6];

/// The end that sends, by its part in the first handshake.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Client,
    Server,
}

pub struct Connection {
    /// The end that opened it last, with its way and its packet.
    opener: Side,
    path: Path,
    request: Packet,
    answer: Packet,
    /// False once the ports on its way may differ on who opened it.
    is_known: bool,
}

impl Connection {
    /// None unless the exchange opens a connection between two stations alone.
    pub fn opened_by(model: &Reference, exchange: &Exchange) -> Option<Self> {
        let (path, request) = (exchange.path, exchange.request.clone());
        let answer = request
            .reply()
            .filter(|it| Some(it) == exchange.reply.as_ref())?;
        let returns = Case::reply(model, exchange)?.verdict_at(path.from)? == Verdict::Pass;
        let is_shared = request.from.0 == SHARED || request.to.0 == SHARED;
        let [request, answer] = [request, answer].map(|packet| match packet.protocol() {
            TCP => packet.at(Step::Established),
            _ => packet,
        });
        (returns && !is_shared).then_some(Self {
            opener: Side::Client,
            path,
            request,
            answer,
            is_known: true,
        })
    }

    /// The next packet from `side`, unless nothing can be said of it.
    pub fn send(&mut self, model: &Reference, side: Side) -> Option<Case> {
        if !self.is_known {
            return None;
        }
        let stands = model.request(self.path, &self.request);
        if side == self.opener {
            let (kind, packet) = (self.kind(side, stands), self.request.clone());
            return Some(Case::along(self.path, packet, kind, stands));
        }
        let back = self.path.reversed();
        let mut verdict = model.reply(self.path, &self.request, &self.answer);
        if stands != Verdict::Pass && self.request.protocol() != TCP {
            if self.is_opened_anew_by_answer(model) {
                (self.opener, self.path) = (side, back);
                std::mem::swap(&mut self.request, &mut self.answer);
                return self.send(model, side);
            }
            // A port that still allows the connection may have forgotten it by now.
            verdict = verdict.min(Verdict::Unspecified);
            self.is_known = !model.may_be_noted(back, &self.answer);
        }
        let kind = self.kind(side, stands);
        Some(Case::along(back, self.answer.clone(), kind, verdict))
    }

    fn is_opened_anew_by_answer(&self, model: &Reference) -> bool {
        !ONE_SIDED.contains(&self.request.protocol())
            && model.is_revoked(self.path, &self.request)
            && model.request(self.path.reversed(), &self.answer) == Verdict::Pass
    }

    fn kind(&self, side: Side, stands: Verdict) -> Kind {
        match (self.opener, side, self.path.from, self.path.to) {
            (Side::Client, ..) if stands == Verdict::Pass => Kind::KeptConnection,
            (Side::Client, ..) if self.request.protocol() == TCP => Kind::RevokedTcp,
            (Side::Client, ..) => Kind::RevokedOther,
            (Side::Server, Side::Client, ..) => Kind::AnswerToReopening,
            (.., None, _) => Kind::InboundReopening,
            (.., None) => Kind::OutboundReopening,
            _ => Kind::LocalReopening,
        }
    }
}
