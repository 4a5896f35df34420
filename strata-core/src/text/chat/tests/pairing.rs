//! Results reach the model in the order of their calls.

use serde_json::json;

use super::{chat, text};

/// Prints no ids, as Qwen's templates do not.
const TEMPLATE: &str = "{% for m in messages %}{{ m.content }}\
    {% for call in m.tool_calls %}{{ call.function.name }}(){% endfor %} {% endfor %}";

/// Each word is a message: calls as `ID:NAME,ID:NAME`, a result as `ID=TEXT` or `ID/NAME=TEXT`, or `ROLE>TEXT`.
fn read(words: &str) -> String {
    let call = |call: &str| call.split_once(':').map(|(id, name)| json!({"id": id, "function": {"name": name}}));
    let message = |word: &str| match (word.split_once('='), word.split_once('>')) {
        (Some((head, content)), _) => {
            let (id, name) = head.split_once('/').unzip();
            json!({"role": "tool", "tool_call_id": id.unwrap_or(head), "name": name, "content": content})
        }
        (_, Some((role, content))) => json!({"role": role, "content": content}),
        _ => json!({"role": "assistant", "tool_calls": Vec::from_iter(word.split(',').map(call))}),
    };
    text(TEMPLATE, &chat(words.split(' ').map(message).collect())).trim().to_owned()
}

#[test]
fn fuzz_results_in_any_order_follow_their_calls() {
    strata_sim::fuzz(20, |random| {
        let mut words = ["1:a,2:b,3:c", "1=A", "2=B", "3=C"];
        random.shuffle(&mut words[1..]);
        assert_eq!(read(&words.join(" ")), "a()b()c() A B C");
    });
}

#[test]
fn a_result_goes_where_its_call_expects_it() {
    for (words, expected) in [
        // A late result moves up to its call.
        ("1:a,2:b 2=B user>Q 1=A", "a()b() A B Q"),
        ("1:a 2:b 1=A 2=B", "a() A b() B"),
        // A reused id means the latest turn, and then the order.
        ("0:a,1:b 0=A 0:c,1:d 1=D 0=C", "a()b() A c()d() C D"),
        ("x:a,x:b x=A x=B", "a()b() A B"),
        // A missing result keeps its place.
        ("1:a,2:b,3:c 2=B", "a()b()c() This call has no result. B"),
        // Results without ids go by name, and then by order.
        ("1:a,2:b,3:c,4:d /c=C =B 1=A =D", "a()b()c()d() A B C D"),
        (":a,:b 7=A 8=B", "a()b() A B"),
        ("7=A assistant>So 8=B", "A So B"),
        // An unknown id is accepted where it cannot be misread.
        ("1:a,2:b x1=A x2=B", "a()b() A B"),
        ("1:a,2:b x=B 1=A", "a()b() A B"),
        ("1:a,2:b 2=B x=A 1:a,2:b x=C", "a()b() A B a()b() C"),
        ("1:a,2:b,3:c x/c=C y=B 1=A", "a()b()c() A B C"),
    ] {
        assert_eq!(read(words), expected, "{words}");
    }
}

#[test]
fn a_result_that_would_be_misread_comes_from_the_user_with_its_id() {
    // No call is left for it, or two are, or another result could be meant for the one.
    for (calls, unknown) in [("1:a", 1), ("1:a,2:b,3:c", 1), ("1:a,2:b,3:c", 2), ("1:a,2:b", 2)] {
        let strays = " A further result, for the tool call 9:\n?".repeat(unknown);
        assert_eq!(read(&format!("{calls} 1=A{}", " 9=?".repeat(unknown))), format!("{} A{strays}", read(calls)));
    }
    assert_eq!(read("1:a,2:b 1=A 1=again 2=B"), "a()b() A B A further result, for the tool call 1:\nagain");
}
