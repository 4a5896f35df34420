//! Results reach the model in the order of their calls.

use serde_json::{Value, json};

use super::chat;
use crate::text::testing::language;

/// Prints no ids, as Qwen's templates do not.
const TEMPLATE: &str = "{% for m in messages %}{{ m.content }}\
    {% for call in m.tool_calls %}{{ call.function.name }}(){% endfor %} {% endfor %}";

/// Each call is an id and a name.
fn calls(calls: &[(&str, &str)]) -> Value {
    let call = |&(id, name): &(&str, &str)| json!({"id": id, "function": {"name": name}});
    json!({"role": "assistant", "tool_calls": calls.iter().map(call).collect::<Vec<_>>()})
}

fn result(id: &str, content: &str) -> Value {
    json!({"role": "tool", "tool_call_id": id, "content": content})
}

fn read(messages: &[Value]) -> String {
    language(TEMPLATE).render(&chat(messages.into())).unwrap().text.trim().to_owned()
}

#[test]
fn fuzz_results_in_any_order_follow_their_calls() {
    let three = calls(&[("1", "a"), ("2", "b"), ("3", "c")]);
    strata_sim::fuzz(20, |random| {
        let mut messages = [three.clone(), result("1", "A"), result("2", "B"), result("3", "C")];
        random.shuffle(&mut messages[1..]);
        assert_eq!(read(&messages), "a()b()c() A B C");
    });
}

#[test]
fn a_late_result_moves_up_to_its_call() {
    let user = json!({"role": "user", "content": "Q"});
    assert_eq!(read(&[calls(&[("1", "a"), ("2", "b")]), result("2", "B"), user, result("1", "A")]), "a()b() A B Q");
    assert_eq!(read(&[calls(&[("1", "a")]), calls(&[("2", "b")]), result("1", "A"), result("2", "B")]), "a() A b() B");
}

#[test]
fn a_reused_id_means_the_latest_turn_and_then_the_order() {
    let first = [calls(&[("0", "a"), ("1", "b")]), result("0", "A")];
    let second = [calls(&[("0", "c"), ("1", "d")]), result("1", "D"), result("0", "C")];
    assert_eq!(read(&[&first[..], &second].concat()), "a()b() A c()d() C D");
    assert_eq!(read(&[calls(&[("x", "a"), ("x", "b")]), result("x", "A"), result("x", "B")]), "a()b() A B");
}

#[test]
fn a_missing_result_keeps_its_place() {
    let three = calls(&[("1", "a"), ("2", "b"), ("3", "c")]);
    assert_eq!(read(&[three, result("2", "B")]), "a()b()c() This call has no result. B");
}

#[test]
fn results_without_ids_go_by_name_and_then_by_order() {
    let named = json!({"role": "tool", "name": "c", "content": "C"});
    let four = calls(&[("1", "a"), ("2", "b"), ("3", "c"), ("4", "d")]);
    assert_eq!(read(&[four, named, result("", "B"), result("1", "A"), result("", "D")]), "a()b()c()d() A B C D");
    assert_eq!(read(&[calls(&[("", "a"), ("", "b")]), result("7", "A"), result("8", "B")]), "a()b() A B");
    assert_eq!(read(&[result("7", "A"), json!({"role": "assistant", "content": "So"}), result("8", "B")]), "A So B");
}

#[test]
fn an_unknown_id_is_accepted_where_it_cannot_be_misread() {
    let two = || calls(&[("1", "a"), ("2", "b")]);
    assert_eq!(read(&[two(), result("x1", "A"), result("x2", "B")]), "a()b() A B");
    assert_eq!(read(&[two(), result("x", "B"), result("1", "A")]), "a()b() A B");
    assert_eq!(read(&[two(), result("2", "B"), result("x", "A"), two(), result("x", "C")]), "a()b() A B a()b() C");
    let named = json!({"role": "tool", "tool_call_id": "x", "name": "c", "content": "C"});
    let three = calls(&[("1", "a"), ("2", "b"), ("3", "c")]);
    assert_eq!(read(&[three, named, result("y", "B"), result("1", "A")]), "a()b()c() A B C");
}

#[test]
fn a_result_that_would_be_misread_comes_from_the_user_with_its_id() {
    let all = [("1", "a"), ("2", "b"), ("3", "c")];
    // No call is left for it, or two are, or another result could be meant for the one.
    for (count, unknown) in [(1, 1), (3, 1), (3, 2), (2, 2)] {
        let messages = [vec![calls(&all[..count]), result("1", "A")], vec![result("9", "?"); unknown]].concat();
        let strays = " A further result, for the tool call 9:\n?".repeat(unknown);
        assert_eq!(read(&messages), format!("{} A{strays}", &"a()b()c()"[..3 * count]));
    }
    let twice = [calls(&all[..2]), result("1", "A"), result("1", "again"), result("2", "B")];
    assert_eq!(read(&twice), "a()b() A B A further result, for the tool call 1:\nagain");
}
