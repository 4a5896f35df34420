//! What has been said in a chat, and how much of it the model still reads.

use std::path::Path;

use strata_core::files::{NewFile, follow_links};
use strata_core::{Error, ErrorKind, Input, Message, Request, Result, Role};

use crate::{console, invalid};

/// An answer is left this share of the context, unless `max_tokens` is less.
const ANSWER_SHARE: f64 = 0.25;
/// Dropping turns costs a prefill of all the rest, so they are dropped down to this share of what would fit.
const REFILL_SHARE: f64 = 0.75;

#[derive(Clone, Default)]
pub struct Transcript {
    /// All of a request but its messages.
    pub options: Request,
    system: Option<Message>,
    /// Each begins with a question.
    turns: Vec<Vec<Message>>,
    /// So many of the oldest turns no longer fit in the context. They are still saved.
    dropped: usize,
}

impl Transcript {
    pub fn len(&self) -> usize {
        self.system.iter().chain(self.turns.iter().flatten()).count()
    }

    pub fn system(&self) -> Option<String> {
        self.system.as_ref().map(Message::text)
    }

    pub fn set_system(&mut self, text: Option<&str>) {
        self.system = text.map(|text| Message::new(Role::System, text));
    }

    pub fn clear(&mut self) {
        self.turns.clear();
        self.dropped = 0;
    }

    pub fn is_answered(&self) -> bool {
        self.turns.last().is_none_or(|turn| turn.len() > 1)
    }

    /// It takes the place of a question that got no answer.
    pub fn add_question(&mut self, question: Message) {
        if !self.is_answered() {
            self.turns.pop();
        }
        self.turns.push(vec![question]);
    }

    pub fn add_answer(&mut self, answer: Message) {
        self.turns.last_mut().expect("an answer follows a question").push(answer);
    }

    pub fn remove_answer(&mut self) -> Result<()> {
        self.turns
            .last_mut()
            .map(|turn| turn.truncate(1))
            .ok_or_else(|| invalid("there is no question to answer again"))
    }

    pub fn undo(&mut self) -> Result<()> {
        self.turns.pop().ok_or_else(|| invalid("there is no turn to forget"))?;
        self.dropped = self.dropped.min(self.turns.len().saturating_sub(1));
        Ok(())
    }

    pub fn request(&self) -> Request {
        self.request_from(self.dropped)
    }

    fn request_from(&self, first_turn: usize) -> Request {
        let messages = self.system.iter().chain(self.turns[first_turn..].iter().flatten());
        let mut request = self.options.clone();
        request.input = Input::Chat(Vec::from_iter(messages.cloned()).into());
        request
    }

    /// Drops the oldest turns if an answer would have too little room, and tells how many. None is dropped for a
    /// question that cannot fit anyway.
    pub fn fit(&mut self, context: usize, count_tokens: impl Fn(&Request) -> Result<usize>) -> Result<usize> {
        let share = (context as f64 * ANSWER_SHARE) as usize;
        let room = context - self.options.max_tokens.map_or(share, |most| most.min(share));
        let tokens_from = |turn| count_tokens(&self.request_from(turn));
        let last = self.turns.len() - 1;
        if tokens_from(self.dropped)? <= room || tokens_from(last)? >= context {
            return Ok(0);
        }
        let is_too_long =
            |&turn: &usize| tokens_from(turn).is_ok_and(|tokens| tokens as f64 > room as f64 * REFILL_SHARE);
        let turns = Vec::from_iter(self.dropped..last).partition_point(is_too_long);
        self.dropped += turns;
        Ok(turns)
    }

    /// As an OpenAI-style request.
    pub fn save(&self, path: &Path) -> Result<()> {
        let file = NewFile::create(&follow_links(path), || ())?;
        let text = format!("{:#}\n", self.request_from(0).to_json()?);
        fs_err::write(file.scratch(), text).map_err(|cause| Error::new(ErrorKind::File, cause.to_string()))?;
        file.publish()
    }

    pub fn load(path: &Path) -> Result<Self> {
        let about_file = |error: Error| Error::new(error.kind(), format!("{}: {error}", path.display()));
        let mut options = Request::from_json(&console::read(path)?).map_err(about_file)?;
        let mut messages = options.conversation().map_err(about_file)?.messages;
        if !matches!(options.input, Input::Messages(_)) {
            return Err(about_file(invalid("it holds a prompt, and no messages")));
        }
        options.input = Input::default();
        let has_system = messages.first().is_some_and(|message| message.role == Role::System);
        let system = has_system.then(|| messages.remove(0));
        let turns = messages.chunk_by(|_, next| next.role != Role::User).map(Vec::from).collect();
        Ok(Self { options, system, turns, dropped: 0 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn texts(request: &Request) -> Vec<String> {
        request.conversation().unwrap().messages.iter().map(Message::text).collect()
    }

    #[test]
    fn the_oldest_turns_make_room_but_not_for_a_question_that_cannot_fit() {
        let mut transcript = Transcript::default();
        transcript.set_system(Some("0123456789"));
        let mut ask = |question: &str| {
            transcript.add_question(Message::new(Role::User, question));
            let dropped = transcript.fit(100, |request| Ok(texts(request).concat().len())).unwrap();
            let sent = texts(&transcript.request());
            if question.len() < 90 {
                transcript.add_answer(Message::new(Role::Assistant, "reply"));
            }
            (dropped, sent)
        };
        let dropped = Vec::from_iter((0..9).map(|turn| ask(&format!("ask {turn}")).0));
        assert_eq!(dropped, [0, 0, 0, 0, 0, 0, 0, 3, 0]);
        assert_eq!(ask(&"x".repeat(90)).0, 0);
        assert_eq!(ask("ask 9").1[..2], ["0123456789", "ask 3"]);
        assert_eq!(ask(&"y".repeat(80)), (7, vec!["0123456789".into(), "y".repeat(80)]));
        assert_eq!(transcript.len(), 23);
    }
}
