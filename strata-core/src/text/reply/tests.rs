//! Replies as models write them, cut into tokens in every way.

use serde_json::{Value, json};

use super::{Parser, Part, Reply};
use crate::text::format::Opening;
use crate::text::testing::{Sum, XML_TEMPLATE, chat_with_tools, keys, language, load};
use crate::text::tokenizer::byte_name;
use crate::text::{Chat, Language, Rules};

/// The reader for a reply to `chat`, without the cost of rendering its prompt.
fn reply(language: &Language, chat: &Chat, rules: &Rules) -> Reply {
    let opening = if chat.thinking == Some(false) { Opening::Answer } else { Opening::Reasoning };
    let parser = Parser::for_chat(language.tokenizer.format, chat.callable_tools().unwrap(), &opening, false);
    Reply::new(language.tokenizer.clone(), parser, None, rules, chat.single_call).unwrap()
}

/// What `output` adds up to, after checking that it does so however it is cut, and also with its calls streamed.
fn read(chat: &Chat, stop: &[&str], output: &[u8]) -> Sum {
    let mut random = fastrand::Rng::with_seed(output.len() as u64);
    let cuts = [1, 2, 5, 17, output.len().max(1)].map(|longest| {
        let mut rest = output;
        std::iter::from_fn(|| {
            rest.split_off(..random.usize(1..=longest).min(rest.len())).filter(|piece| !piece.is_empty())
        })
        .map(|piece| piece.iter().copied().map(byte_name).collect::<String>())
        .collect::<Vec<_>>()
    });
    // A vocabulary in which each piece is a token.
    let names = cuts.concat();
    let mut keys = keys(XML_TEMPLATE);
    keys.key("tokenizer.ggml.token_type", vec![1; names.len() + 1]);
    keys.key("tokenizer.ggml.bos_token_id", 0).key("tokenizer.ggml.eos_token_id", 0);
    let language = load(keys.key("tokenizer.ggml.tokens", [vec![String::new()], names].concat())).unwrap();

    let rules = Rules { stop: stop.iter().map(|stop| stop.to_string()).collect(), ..Rules::default() };
    let mut tokens = 1..;
    let [first, others @ ..] = cuts
        .each_ref()
        .map(|pieces| Sum::of(reply(&language, chat, &rules), &tokens.by_ref().take(pieces.len()).collect::<Vec<_>>()));
    others.iter().for_each(|other| assert_eq!(*other, first, "{:?}", String::from_utf8_lossy(output)));
    let tokens = Vec::from_iter(1..=cuts[0].len() as u32);
    if !first.calls.is_empty() && stop.is_empty() {
        let streaming = reply(&language, chat, &Rules { streams_calls: true, ..rules });
        assert_eq!(Sum::of(streaming, &tokens), first, "{:?}", String::from_utf8_lossy(output));
    }
    first
}

fn answer(output: &str) -> Sum {
    read(&chat_with_tools(), &[], output.as_bytes())
}

/// What the output adds up to if each byte is a token.
fn bytewise(language: &Language, output: impl AsRef<[u8]>, streams_calls: bool) -> Sum {
    let reply = reply(language, &chat_with_tools(), &Rules { streams_calls, ..Rules::default() });
    Sum::of(reply, &Vec::from_iter(output.as_ref().iter().copied().map(u32::from)))
}

fn thinking() -> Chat {
    Chat { thinking: Some(true), ..chat_with_tools() }
}

fn sum(reasoning: &str, text: &str, calls: &[(&str, Value)]) -> Sum {
    let calls = calls.iter().map(|(name, arguments)| (name.to_string(), arguments.clone())).collect();
    Sum { reasoning: reasoning.into(), text: text.into(), calls, ..Sum::default() }
}

fn xml(name: &str, arguments: &[(&str, &str)]) -> String {
    let parameter = |(key, value): &(&str, &str)| format!("<parameter={key}>\n{value}\n</parameter>\n");
    let parameters: String = arguments.iter().map(parameter).collect();
    format!("<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>")
}

#[test]
fn reasoning_text_and_calls_come_apart() {
    let output = format!("\nHm < 2\n</think>\n\nOn it 🙂\n\n{}\n{}\n", xml("write", &[("line", "3")]), xml("now", &[]));
    let calls = [("write", json!({"line": 3})), ("now", json!({}))];
    assert_eq!(read(&thinking(), &[], output.as_bytes()), sum("Hm < 2", "On it 🙂", &calls));
    assert_eq!(answer("\n<think>\nHm</think> Yes </think>\n"), sum("Hm", "Yes </think>\n", &[]));
    assert_eq!(read(&thinking(), &[], b"Cut off </thi"), sum("Cut off </thi", "", &[]));
}

#[test]
fn the_schema_types_the_arguments() {
    let cases = [
        ("text", "42", json!("42")),
        ("text", "\n \"quoted\"\n", json!("\n \"quoted\"\n")),
        ("text", "", json!("")),
        ("line", " 42 ", json!(42)),
        ("line", "\"42\"", json!(42)),
        ("line", "many", json!("many")),
        ("force", "True", json!(true)),
        ("note", "null", json!(null)),
        ("note", "7", json!("7")),
        ("tags", "[\"x\"]", json!(["x"])),
        ("undeclared", "{\"a\": 1}", json!({"a": 1})),
    ];
    for (key, text, value) in cases {
        assert_eq!(answer(&xml("write", &[(key, text)])), sum("", "", &[("write", json!({key: value}))]));
    }
}

#[test]
fn an_argument_may_contain_the_tags() {
    let values = [
        "</parameter>",
        "a\n</parameter>\nb",
        "</parameter><parameter=other>x",
        "\n<parameter=line>\n1",
        "</parameter></function> and </tool_call>",
        "<tool_call>\n<function=now>",
        "</function>\n</tool_call>",
    ];
    for text in values {
        let expected = sum("", "", &[("write", json!({"text": text, "line": 2}))]);
        assert_eq!(answer(&xml("write", &[("text", text), ("line", "2")])), expected);
        assert_eq!(answer(&xml("write", &[("line", "2"), ("text", text)])), expected);
    }
}

#[test]
fn slips_in_a_call_are_forgiven() {
    let whole = xml("write", &[("path", "a"), ("line", "2")]);
    let slips = [
        whole.replace('\n', ""),
        whole.replace("</tool_call>", ""),
        whole.replace("</function>", ""),
        whole.replace("</parameter>\n", ""),
        whole.replace("<tool_call>", ""),
        whole.replace("=path", "=\"path\""),
        r#"<tool_call> {"name": "write", "arguments": {"path": "a", "line": 2,}} </tool_call>"#.into(),
        r#"<tool_call>{"name": "write", "arguments": {"path": "a", "line": 2}</tool_call>"#.into(),
        r#"<tool_call>{"function": {"name": "write", "arguments": "{\"path\": \"a\", \"line\": 2}"}}"#.into(),
        r#"<|tool_call|>[{"arguments": {"path": "a", "line": 2}, "name": "write"}]"#.into(),
        r#"{"name": "write", "parameters": {"path": "a", "line": 2}}"#.into(),
    ];
    let call = || ("write", json!({"path": "a", "line": 2}));
    for output in slips {
        assert_eq!(answer(&output), sum("", "", &[call()]), "{output}");
        assert_eq!(answer(&format!("{output}\n{output}")), sum("", "", &[call(), call()]), "{output}");
    }
    let raw_line_break = "<tool_call>{\"name\": \"write\", \"arguments\": {\"text\": \"}\n</tool_call>\\\"\"}}";
    assert_eq!(answer(raw_line_break), sum("", "", &[("write", json!({"text": "}\n</tool_call>\""}))]));
}

#[test]
fn a_call_in_reasoning_counts_only_if_the_reasoning_is_never_closed() {
    let output = format!("Hm\n{}", xml("now", &[]));
    assert_eq!(read(&thinking(), &[], output.as_bytes()), sum("Hm", "", &[("now", json!({}))]));
    assert_eq!(read(&thinking(), &[], format!("{output}</think>No").as_bytes()), sum(&output, "No", &[]));
}

#[test]
fn what_is_no_call_stays_text() {
    let outputs = [
        " Use <tool_call> to call. ",
        r#"<tool_call>[{"arguments": {"city": "Lisbon"}}]"#,
        "<tool_call>\n<function=write>\n<parameter=text>\ncut </function> off",
        r#"{"name": "Ada", "arguments": {}} <b>"#,
        "[1] <tool_",
        "<thin",
    ];
    outputs.into_iter().for_each(|output| assert_eq!(answer(output), sum("", output, &[])));
    let call = xml("now", &[]);
    assert_eq!(read(&Chat { tools: Vec::new(), ..chat_with_tools() }, &[], call.as_bytes()), sum("", &call, &[]));
}

#[test]
fn stop_strings_end_the_answer_and_nothing_else() {
    let read = |stop: &[&str], output: &str| read(&thinking(), stop, output.as_bytes());
    assert_eq!(read(&["END"], "END</think>an EN, an END."), sum("END", "an EN, an ", &[]));
    assert_eq!(read(&["END", ""], "</think>the EN"), sum("", "the EN", &[]));
    assert_eq!(read(&["abcd", "bc"], "</think>abcd"), sum("", "a", &[]));
    assert_eq!(read(&["éé"], "</think>éèéé"), sum("", "éè", &[]));
    assert_eq!(read(&["now"], &format!("</think>no{}", xml("now", &[]))), sum("", "no", &[("now", json!({}))]));
}

#[test]
fn a_single_call_ends_the_reply() {
    let output = xml("now", &[]).repeat(2);
    assert_eq!(read(&Chat { single_call: true, ..chat_with_tools() }, &[], output.as_bytes()).calls.len(), 1);
}

#[test]
fn text_is_released_as_soon_as_it_is_certain() {
    let language = language(XML_TEMPLATE);
    let mut reply = language.reply(&chat_with_tools());
    let released = "é<a".bytes().map(|byte| reply.push(byte.into()).unwrap()).collect::<Vec<_>>();
    assert_eq!(released, [vec![], vec![Part::Text("é".into())], vec![], vec![Part::Text("<a".into())]]);
}

/// The arguments of the calls that were streamed before the reply's end.
fn streamed(chat: &Chat, output: &str) -> Vec<String> {
    let mut reply = reply(&language(XML_TEMPLATE), chat, &Rules { streams_calls: true, ..Rules::default() });
    let mut calls: Vec<String> = Vec::new();
    for part in output.bytes().flat_map(|byte| reply.push(byte.into()).unwrap()) {
        match part {
            Part::CallStart(call) => calls.push(call.arguments),
            Part::Arguments(more) => *calls.last_mut().unwrap() += &more,
            other => panic!("{other:?}"),
        }
    }
    assert!(reply.finish().is_empty());
    calls
}

#[test]
fn arguments_are_released_as_soon_as_they_are_certain() {
    let start = "<tool_call>\n<function=write>\n<parameter=line>\n2\n</parameter>\n";
    let list = "\"x\", ".repeat(60);
    for (output, expected) in [
        (format!("{start}<parameter=text>\n<b>\"é\"\n1 </par"), r#"{"line":2,"text":"<b>\"é\"\n1"#.to_owned()),
        (format!("{start}<parameter=note>\nnull"), r#"{"line":2,"note":"#.into()),
        (format!("{start}<parameter=note>\nnull and void"), r#"{"line":2,"note":"null and void"#.into()),
        (format!("{start}<parameter=tags>\n[{list}\"y"), format!(r#"{{"line":2,"tags":[{}"y"#, list.replace(' ', ""))),
        (
            r#"<tool_call>{"name": "write", "arguments": {"tags": ["x",], "text": "a b"#.into(),
            r#"{"tags":["x"],"text":"a b"#.into(),
        ),
    ] {
        assert_eq!(streamed(&chat_with_tools(), &output), [expected]);
    }
    let two = r#"<|tool_call|>[{"name": "now", "arguments": {}}, {"name": "write", "arguments": {"line": 1"#;
    assert_eq!(streamed(&chat_with_tools(), two), ["{}", r#"{"line":1"#]);
    assert_eq!(streamed(&Chat { single_call: true, ..chat_with_tools() }, two), ["{}"]);
    assert_eq!(answer(&xml("write", &[("tags", &format!("[{list}\"y\"]")), ("line", "2")])).calls.len(), 1);
}

#[test]
fn fuzz_a_streamed_call_has_the_arguments_of_the_whole_one() {
    let fragments = Vec::from_iter(
        "</parameter>¦<parameter=text>¦<parameter=line>¦<parameter=note>¦<parameter=x>¦</parameter>\n<parameter=path>\n¦\
        </function>¦</tool_call>¦<tool_call>¦\n¦\n¦ ¦<¦>¦\"¦\\¦7¦é¦null¦[\"x\"]¦some words"
            .split('¦'),
    );
    let language = language(XML_TEMPLATE);
    strata_sim::fuzz(3000, |random| {
        let key = random.choice(["text", "note", "tags"]).unwrap();
        let value: String = (0..random.usize(..10)).map(|_| fragments[random.usize(..fragments.len())]).collect();
        let output = xml("write", &[(key, &value)]);
        assert_eq!(bytewise(&language, &output, true), bytewise(&language, &output, false), "{output:?}");
    });
}

#[test]
fn stops_follow_the_rules_of_vllm() {
    let language = language(XML_TEMPLATE);
    let text = |rules: Rules| Sum::of(language.completion(&rules).unwrap(), &b"a.b.c;d".map(u32::from)).text;
    let at_dot = Rules { stop: vec![".".into()], ..Rules::default() };
    let at_token = Rules { stop_tokens: vec![b';'.into()], ..Rules::default() };
    assert_eq!(text(Rules { keeps_stop: true, ..at_dot.clone() }), "a.");
    assert_eq!(text(Rules { min_tokens: 3, ..at_dot }), "a.b");
    assert_eq!(text(at_token.clone()), "a.b.c");
    assert_eq!(text(Rules { keeps_stop: true, ..at_token.clone() }), "a.b.c;");

    let mut reply = language.completion(&Rules { min_tokens: 1, ..at_token }).unwrap();
    for banned in [1 + language.tokenizer().end_tokens().len(), 0] {
        let mut logits = vec![0.0; language.tokenizer().vocabulary_size()];
        reply.restrict(&mut logits).unwrap();
        assert_eq!(logits.iter().filter(|logit| logit.is_infinite()).count(), banned);
        reply.push(b'a'.into()).unwrap();
    }
}

#[test]
fn control_tokens_add_nothing_unless_they_mark_a_call() {
    let language = language(XML_TEMPLATE);
    let tokens = language.tokenizer().encode(r#"a<s>b<|tool_call|>[{"name": "now"}]<|im_end|>"#, true);
    let reply = language.reply(&chat_with_tools());
    assert_eq!(Sum::of(reply, &tokens), sum("", "ab", &[("now", json!({}))]));
}

#[test]
fn long_runs_are_read_in_linear_time() {
    let language = language(XML_TEMPLATE);
    let starts = ["", "x", "<think>x", "<tool_call>", "[", "<function=write>", "<function=write><parameter=text>"];
    for (start, filler) in
        starts.into_iter().flat_map(|start| [" ", "<", "]", "</tool_call> "].map(|filler| (start, filler)))
    {
        let output = format!("{start}{}x", filler.repeat((1 << 18) / filler.len()));
        let sum = bytewise(&language, output, false);
        assert!((sum.reasoning + &sum.text).ends_with('x'));
    }
}

#[test]
fn fuzz_any_output_adds_up_the_same_however_it_is_cut() {
    let fragments: Vec<&[u8]> = "<think>¦</think>¦<tool_call>¦</tool_call>¦<|tool_call|>¦<function=write>¦<function=¦\
        </function>¦<parameter=text>¦<parameter=line>¦</parameter>¦</parameter></function>¦\n¦ ¦<¦>¦{¦}¦[¦]¦\"¦\\¦,¦7¦é¦🙂¦\
        {\"name\": \"now\"}¦{\"name\": \"write\", \"arguments\": {¦ST¦OP"
        .split('¦')
        .map(str::as_bytes)
        .chain([&b"\xF0\x9F"[..], b"\xA9"])
        .collect();
    strata_sim::fuzz(1000, |random| {
        let output: Vec<u8> =
            (0..random.usize(..16)).flat_map(|_| fragments[random.usize(..fragments.len())]).copied().collect();
        let text = String::from_utf8_lossy(&output);
        read(&thinking(), &["STOP"], &output);
        let sum = read(&chat_with_tools(), &["STOP"], &output);
        if sum.calls.is_empty() && !text.trim_start().starts_with("<think>") {
            assert_eq!(Some(sum.text.as_str()), text.split("STOP").next());
        }
    });
}

#[test]
fn fuzz_a_damaged_call_is_read_as_calls_or_kept_as_text() {
    let language = language(XML_TEMPLATE);
    let outputs = [
        xml("write", &[("text", "é</parameter>\n<parameter=x>"), ("tags", "[\"x\"]"), ("line", "2")]),
        r#"<|tool_call|>[{"name": "write", "arguments": {"text": "é\"\u00e9", "tags": ["x"],}}, {"name": "now"}]"#
            .into(),
    ];
    strata_sim::fuzz(5000, |random| {
        let mut output = outputs[random.usize(..2)].clone().into_bytes();
        for _ in 0..random.usize(..4) {
            let starts = [random.usize(..=output.len()), random.usize(..=output.len())];
            let [from, to] = starts.map(|start| start..output.len().min(start + random.usize(..30)));
            output.splice(to, output[from].to_vec());
        }
        let sum = bytewise(&language, &output, false);
        assert!(sum.calls.iter().all(|(name, arguments)| !name.is_empty() && arguments.is_object()));
        assert!(!sum.calls.is_empty() || sum.text == String::from_utf8_lossy(&output), "{sum:?}");
    });
}
