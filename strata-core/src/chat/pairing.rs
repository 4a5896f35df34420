//! Puts each tool result where its call expects it.
//!
//! Most templates print no ids, so a model pairs results with calls by their order alone.

use std::borrow::Cow;
use std::collections::{HashMap, VecDeque};

use super::{ContentPart, Message, Role, ToolCall};

/// Stands for a missing result that others follow, which would otherwise move up into its place.
const NO_RESULT: &str = "This call has no result.";

/// A message with its index in the conversation, by which errors name it.
type Indexed<'a> = (usize, Cow<'a, Message>);

/// A message that is no result, with the results that follow it.
#[derive(Default)]
struct Turn<'a> {
    /// Only results that open the chat have none.
    message: Option<(usize, &'a Message)>,
    /// One for each call.
    results: Vec<Option<Indexed<'a>>>,
    /// Results that no id ties to a call.
    unpaired: Vec<(usize, &'a Message)>,
    /// Results that would be misread in the place of any call.
    strays: Vec<(usize, &'a Message)>,
}

/// The calls with one id. Some clients number calls afresh in every turn, or give them all the same id.
struct Unanswered {
    turn: usize,
    calls: VecDeque<usize>,
}

/// The chat with each message's calls followed by their results, in the order of the calls.
pub fn order_results(messages: &[Message]) -> Vec<Indexed<'_>> {
    let mut turns = vec![Turn::default()];
    let mut by_id: HashMap<&str, Unanswered> = HashMap::new();
    // The assistant's latest turn, if it has calls.
    let mut latest = None;
    for (index, message) in messages.iter().enumerate() {
        if message.role != Role::Tool {
            let turn = turns.len();
            for (call, ToolCall { id, .. }) in message.tool_calls.iter().enumerate() {
                let unanswered = by_id.entry(id).or_insert(Unanswered { turn, calls: VecDeque::new() });
                if unanswered.turn != turn {
                    *unanswered = Unanswered { turn, calls: VecDeque::new() };
                }
                unanswered.calls.push_back(call);
            }
            if message.role == Role::Assistant {
                latest = (!message.tool_calls.is_empty()).then_some(turn);
            }
            let results = vec![None; message.tool_calls.len()];
            turns.push(Turn { message: Some((index, message)), results, ..Turn::default() });
        } else if let Some(id) = call_id(message)
            && let Some(unanswered) = by_id.get_mut(id)
        {
            match unanswered.calls.pop_front() {
                Some(call) => turns[unanswered.turn].results[call] = Some((index, Cow::Borrowed(message))),
                None => turns.last_mut().expect("it starts with one").strays.push((index, message)),
            }
        } else {
            // Without calls before it, as in a history that was cut, a result stays where it is.
            let turn = latest.unwrap_or(turns.len() - 1);
            turns[turn].unpaired.push((index, message));
        }
    }
    let mut ordered = Vec::with_capacity(messages.len());
    turns.into_iter().for_each(|turn| turn.append_to(&mut ordered));
    ordered
}

/// The user hands over a result that has no place of its own, and says what it answers.
fn from_user(result: &Message) -> Message {
    let id = call_id(result).unwrap_or_default();
    let mut message = Message::new(Role::User, format!("A further result, for the tool call {id}:\n{}", result.text()));
    message.content.extend(result.images().cloned().map(ContentPart::Image));
    message
}

fn call_id(result: &Message) -> Option<&str> {
    result.tool_call_id.as_deref().filter(|id| !id.is_empty())
}

impl<'a> Turn<'a> {
    fn append_to(self, ordered: &mut Vec<Indexed<'a>>) {
        let Self { message, mut results, unpaired, mut strays } = self;
        let borrowed = |(index, message)| (index, Cow::Borrowed(message));
        let calls = message.map_or(&[][..], |(_, message)| &message.tool_calls);
        let ids_count = results.iter().any(Option::is_some) && calls.iter().all(|call| !call.id.is_empty());

        // A result without a known id goes by its tool's name if it has one, and else by its order.
        let mut by_name: HashMap<&str, VecDeque<usize>> = HashMap::new();
        for (index, call) in calls.iter().enumerate().filter(|(index, _)| results[*index].is_none()) {
            by_name.entry(&call.name).or_default().push_back(index);
        }
        let mut nameless = Vec::new();
        for (index, result) in unpaired {
            match result.name.as_deref().and_then(|name| by_name.get_mut(name)?.pop_front()) {
                Some(call) => results[call] = Some(borrowed((index, result))),
                None => nameless.push((index, result)),
            }
        }
        // Where other results go by their ids, the order says nothing, so only one call may be left for it.
        let is_only_match = nameless.len() == 1 && results.iter().filter(|result| result.is_none()).count() == 1;
        if ids_count && !is_only_match {
            strays.extend(nameless.extract_if(.., |(_, result)| call_id(result).is_some()));
        }
        let mut nameless = nameless.into_iter().map(borrowed);
        results.iter_mut().filter(|result| result.is_none()).for_each(|result| *result = nameless.next());
        results.truncate(results.iter().rposition(Option::is_some).map_or(0, |last| last + 1));

        let index = message.map_or(0, |(index, _)| index);
        let missing = |call: &ToolCall| (index, Cow::Owned(Message::tool_result(&call.id, NO_RESULT)));
        ordered.extend(message.map(borrowed));
        ordered.extend(results.into_iter().zip(calls).map(|(result, call)| result.unwrap_or_else(|| missing(call))));
        ordered.extend(nameless);
        ordered.extend(strays.into_iter().map(|(index, result)| (index, Cow::Owned(from_user(result)))));
    }
}
