//! A model that picks at random among the allowed tokens must still write what the request demands.

mod families;

use serde_json::{Value, json};

use crate::chat::{Message, Role, ToolChoice};
use crate::text::families::HERMES;
use crate::text::format::{CallLayout, CallSyntax, ReplyFormat, Tags};
use crate::text::testing::{
    PLAIN_TEMPLATE, Sum, XML_TEMPLATE, chat_with_tools, keys, language, load, sentence_piece_keys, tools,
};
use crate::text::{Chat, Constraint, Language, Reply, Rules};

fn allowed(language: &Language, reply: &mut Reply) -> Vec<u32> {
    let mut logits = vec![0.0; language.tokenizer().vocabulary_size()];
    reply.restrict(&mut logits).unwrap();
    (0..).zip(logits).filter(|(_, logit)| logit.is_finite()).map(|(token, _)| token).collect()
}

/// Leans towards the tokens that close a string, a parameter or the reply, so that it comes to an end.
fn babble(language: &Language, chat: &Chat, rules: &Rules, seed: u64) -> Sum {
    let tokenizer = language.tokenizer();
    let mut random = fastrand::Rng::with_seed(seed);
    let mut sum = Sum::default();
    let mut reply = language.chat(chat, rules).unwrap().1;
    let mut wished = Vec::new();
    let closer = match tokenizer.format.calls.syntax {
        CallSyntax::Pairs(tags) => tags.value_close,
        CallSyntax::Named(_) => "<|\"|>",
        _ => "\n</parameter>\n",
    };
    for _ in 0..20_000 {
        if wished.is_empty() && random.usize(..4) == 0 {
            let wish = random.choice(["\"", "}", closer, "<|im_end|>"]).unwrap();
            wished = tokenizer.encode(wish, true).into_iter().rev().collect();
        }
        let allowed = allowed(language, &mut reply);
        let token = wished.pop().filter(|wish| allowed.contains(wish)).or(random.choice(allowed)).unwrap();
        sum.add(reply.push(token).unwrap());
        if tokenizer.is_end(token) {
            sum.add(reply.finish());
            return sum;
        }
    }
    panic!("the reply did not end: {sum:?}");
}

fn constrained(constraint: Constraint) -> Rules {
    Rules { constraint: Some(constraint), reasoning_budget: Some(9), ..Rules::default() }
}

/// Whether the text and an end token may be the whole reply.
fn accepts(language: &Language, mut reply: Reply, text: &str) -> bool {
    let tokens = language.tokenizer().encode(&format!("{text}<|im_end|>"), true);
    tokens.into_iter().all(|token| allowed(language, &mut reply).contains(&token) && reply.push(token).is_ok())
}

fn question(thinking: bool) -> Chat {
    Chat { tools: Vec::new(), thinking: Some(thinking), ..chat_with_tools() }
}

fn check_call((name, arguments): &(String, Value)) {
    let fits = |(key, value): (&String, &Value)| match key.as_str() {
        "path" => value.as_str().is_some_and(|path| path.len() <= 9 && path.ends_with(".txt")),
        "text" => value.is_string(),
        "mode" => value == "new" || value == "append",
        "line" => value.as_u64().is_some_and(|line| (1..=99).contains(&line)),
        "force" => value.is_boolean(),
        "note" => value.is_null() || value.as_str().is_some_and(|note| note.chars().count() <= 4),
        _ => key == "tags" && value.as_array().is_some_and(|tags| tags.iter().all(|tag| tag == "x" || tag == "y")),
    };
    assert!(arguments.as_object().unwrap().iter().all(fits), "{arguments}");
    assert_eq!(name == "write", arguments.get("path").and(arguments.get("line")).is_some(), "{name} {arguments}");
}

#[test]
fn an_answer_fits_its_schema_also_after_reasoning() {
    let schema = json!({
        "type": "object",
        "properties": {"name": {"type": "string", "maxLength": 5}, "age": {"type": "integer", "minimum": 0, "maximum": 9}},
        "required": ["name", "age"],
        "additionalProperties": false,
    });
    let language = language(XML_TEMPLATE);
    let rules = constrained(Constraint::JsonSchema(schema));
    for seed in 0..40 {
        let answer: Value =
            serde_json::from_str(&babble(&language, &question(seed % 2 == 0), &rules, seed).text).unwrap();
        assert!(answer["name"].as_str().unwrap().chars().count() <= 5 && answer["age"].as_u64().unwrap() <= 9);
    }
}

#[test]
fn sentence_piece_s_bytes_and_spaces_are_held_to_a_regex() {
    let language = load(&sentence_piece_keys("<s>{{ messages[0].content }}")).unwrap();
    let pattern = "[ ü][ab éü]{2,6}";
    let regex = regex_automata::meta::Regex::new(&format!("^{pattern}$")).unwrap();
    for seed in 0..20 {
        let text = babble(&language, &question(false), &constrained(Constraint::Regex(pattern.into())), seed).text;
        assert!(regex.is_match(&text), "{text:?}");
    }
}

#[test]
fn an_answer_matches_its_regex() {
    let pattern = r"(\n| |<think>)[a-c]{2,5}/é\n?";
    let language = language(XML_TEMPLATE);
    let rules = constrained(Constraint::Regex(pattern.into()));
    let regex = regex_automata::meta::Regex::new(&format!("^{pattern}$")).unwrap();
    for seed in 0..40 {
        let text = babble(&language, &question(seed % 2 == 0), &rules, seed).text;
        assert!(regex.is_match(&text), "{text:?}");
    }
}

#[test]
fn a_required_call_fits_its_tool_in_every_syntax() {
    let rules = Rules { reasoning_budget: Some(3), ..Rules::default() };
    for language in [XML_TEMPLATE, PLAIN_TEMPLATE, "{# <|tool_call|> #}{{ tools }}"].map(language) {
        for seed in 0..30 {
            let chat = |tool_choice| Chat { tool_choice, thinking: Some(seed % 2 == 0), ..chat_with_tools() };
            let required = babble(&language, &chat(ToolChoice::Required), &rules, seed);
            assert!(required.text.is_empty() && !required.calls.is_empty(), "{required:?}");
            let named = babble(&language, &chat(ToolChoice::Named("write".into())), &rules, seed);
            assert!(matches!(&named.calls[..], [(name, _)] if name == "write"), "{named:?}");
            required.calls.iter().chain(&named.calls).for_each(check_call);
        }
    }
}

#[test]
fn with_tools_and_a_schema_the_reply_is_one_or_the_other() {
    let rules = constrained(Constraint::JsonSchema(json!({"const": {"name": "now", "arguments": "<tool_call>"}})));
    let language = language(XML_TEMPLATE);
    let replies: Vec<Sum> = (0..20).map(|seed| babble(&language, &chat_with_tools(), &rules, seed)).collect();
    let (answers, calls): (Vec<_>, Vec<_>) = replies.iter().partition(|reply| reply.calls.is_empty());
    assert!(!answers.is_empty() && answers.iter().all(|reply| serde_json::from_str::<Value>(&reply.text).is_ok()));
    assert!(!calls.is_empty() && calls.iter().all(|reply| reply.text.is_empty()));
}

#[test]
fn json_may_be_laid_out_freely_but_not_padded_without_end() {
    let language = language("");
    let rules = constrained(Constraint::JsonSchema(json!({"type": "object"})));
    let accepts = |text: &str| {
        let mut reply = language.completion(&rules).unwrap();
        language.tokenizer().encode(text, true).into_iter().all(|token| reply.push(token).is_ok())
    };
    assert!(accepts("{\"a\":[1,2]}") && accepts("{\"a\": [1, 2]}") && accepts("{\n    \"a\": 1\n}"));
    assert!(!accepts(&format!("{{{}", " ".repeat(99))) && !accepts(&format!("{{{}", "\n".repeat(99))));
}

#[test]
fn an_answer_fits_its_gbnf() {
    let language = language("");
    let nested = "root ::= value # a comment\nvalue ::= number | \"[\" ws (\n value (\",\" ws value)*\n)? \"]\"\n\
        number ::= [1-9] [0-9]{0, 2}\nws ::= | \" \"";
    for (grammar, good, bad) in [
        (nested, &["7", "[]", "[ 1, [20,300]]"][..], &["", "[1", "[1000]", "[  1]"][..]),
        (r#"root ::= [a-z]+ "a" | "\x41\u00e9\n\"/" [^\]^-] ."#, &["banana", "Aé\n\"/x\n"], &["b", "Aé\n\"/-x"]),
        (r#"root ::= "(" root ")" root |"#, &["", "(())()"], &["(()"]),
    ] {
        let rules = constrained(Constraint::Grammar(grammar.into()));
        let fits = |text: &&str| accepts(&language, language.completion(&rules).unwrap(), text);
        assert_eq!(Vec::from_iter([good, bad].concat().into_iter().filter(fits)), good, "{grammar}");
    }
}

#[test]
fn schemas_from_generators_are_enforced_where_they_can_be_and_else_named() {
    let language = language("");
    let string = |pattern: &str| json!({"type": "string", "pattern": pattern});
    let record =
        |names: Value| json!({"type": "object", "propertyNames": names, "additionalProperties": {"type": "null"}});
    let set =
        json!({"type": "array", "uniqueItems": true, "items": {"$ref": "#/$defs/a"}, "$defs": {"a": {"enum": [1, 2]}}});
    // Each has what it accepts, what it refuses, and the keyword that is not enforced.
    for (schema, good, bad, unenforced) in [
        (string(r"^(?!\.)(?!ab)[a-c.]+$"), r#""a.""#, r#""abc""#, ""),
        (string(r"^(?=.*\d)(?!.*x)\w+$"), r#""a1""#, r#""a""#, ""),
        (string(r"^(?=.*\d)(?!.*x)\w+$"), r#""1""#, r#""1x""#, ""),
        (string(r"^(?!.*\.\.)[a.]+(?<!b)$"), r#""a.a""#, r#""b""#, "pattern"),
        (string(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), r#""1.5""#, r#""x""#, "pattern"),
        (string(r"^(a)\1$"), r#""aa""#, "1", "pattern"),
        (json!({"type": "string", "format": "path"}), r#""a""#, "1", "format"),
        (json!({"type": "integer", "format": "int32"}), "1", "1.5", ""),
        (set, "[2,1]", "[1,1]", ""),
        (json!({"type": "array", "items": {"type": "null"}, "uniqueItems": true}), "[null]", "[1]", "uniqueItems"),
        (record(json!({"type": "string"})), r#"{"a":null}"#, r#"{"a":1}"#, ""),
        (record(json!({"enum": ["a", "b"]})), r#"{"b":null}"#, r#"{"c":null}"#, ""),
        (record(string("^x")), r#"{"xy":null}"#, r#"{"y":null}"#, ""),
        (record(json!({"maxLength": 2})), r#"{"ab":null}"#, r#"{"abc":null}"#, ""),
        (json!({"anyOf": [{"not": {}}, {"type": "null"}]}), "null", "1", ""),
        (json!({"type": "integer", "not": {"const": 1}}), "2", "null", "not"),
        (json!({"properties": {"not": {"const": {"if": 1}}}, "required": ["not"]}), r#"{"not":{"if":1}}"#, "{}", ""),
    ] {
        let reply = || language.completion(&constrained(Constraint::JsonSchema(schema.clone()))).unwrap();
        assert!(accepts(&language, reply(), good) && !accepts(&language, reply(), bad), "{schema}");
        let warning = format!("{unenforced} at # in the answer's schema is not fully enforced");
        assert_eq!(reply().warnings(), Vec::from_iter((!unenforced.is_empty()).then_some(warning)), "{schema}");
    }
}

#[test]
fn a_bare_string_in_a_call_obeys_its_look_ahead() {
    let language = language(XML_TEMPLATE);
    let schema = json!({"properties": {"a": {"type": "string", "pattern": r"^(?!\.)[a.]+$"}}});
    let tools = tools([json!({"name": "f", "parameters": schema})]);
    let chat = Chat { tools, tool_choice: ToolChoice::Required, ..chat_with_tools() };
    let fits = ["a.", ".a", "b"].map(|value| {
        let call =
            format!("<tool_call>\n<function=f>\n<parameter=a>\n{value}\n</parameter>\n</function>\n</tool_call>");
        accepts(&language, language.reply(&chat), &call)
    });
    assert_eq!(fits, [true, false, false]);
}

#[test]
fn a_free_reply_calls_only_allowed_tools_and_fits_the_strict_ones() {
    for language in [XML_TEMPLATE, PLAIN_TEMPLATE, &format!("{{# <|tool_call|> #}}{PLAIN_TEMPLATE}")].map(language) {
        let call = |name, arguments: Value| language.tokenizer.format.calls.write([(name, &arguments)].into_iter());
        let good = call("write", json!({"path": "a.txt", "line": 1}));
        let replies = [
            "Just <text>.".into(),
            format!("So:\n{good}\n{good}\nDone."),
            call("write", json!({"line": "x"})),
            call("now", json!({"any": [1]})),
            call("erase", json!({})),
        ];
        let fit = |chat: &Chat| replies.each_ref().map(|text| accepts(&language, language.reply(chat), text));
        let tool_choice = ToolChoice::Allowed { names: vec!["write".into()], required: false };
        let allowed = Chat { tool_choice, ..chat_with_tools() };
        assert_eq!(fit(&allowed), [true, true, true, false, false]);
        assert!(language.render(&allowed).unwrap().text.contains(r#""name": "now""#));
        // Models slip into the forms of their relatives.
        for slip in
            ["<tool_call>[{\"name\": \"now\"}]", "<|tool_call|>{\"name\": \"now\"}", "<function=now>\n</function>"]
        {
            let reply = || language.reply(&allowed);
            let tokens = language.tokenizer().encode(slip, true);
            assert!(!accepts(&language, reply(), slip) || Sum::of(reply(), &tokens).text == slip, "{slip}");
        }
        let no_call = Chat { tool_choice: ToolChoice::NO_CALL, ..chat_with_tools() };
        assert_eq!(fit(&no_call), [true, false, false, false, false]);
        for marker in ["<tool_call>", "<|tool_call|>", "<function="] {
            assert!(!accepts(&language, language.reply(&no_call), marker));
        }
        let mut strict = chat_with_tools();
        strict.tools[0].strict = true;
        assert_eq!(fit(&strict), [true, true, false, true, false]);
    }
}

#[test]
fn a_grammar_goes_on_from_a_prefill() {
    let language = language(XML_TEMPLATE);
    let reply = |begun: &str, thinking| {
        let mut chat = question(thinking);
        chat.messages.push(Message::new(Role::Assistant, begun));
        language.chat(&chat, &constrained(Constraint::JsonSchema(json!({"const": {"a": 1}})))).map(|(_, reply)| reply)
    };
    for thinking in [false, true] {
        assert!(accepts(&language, reply("{\"a", thinking).unwrap(), "\":1}"));
    }
    assert!(reply("Sure", false).err().unwrap().to_string().contains("last message does not start as"));
}

#[test]
fn a_spent_budget_closes_the_reasoning() {
    let language = language(XML_TEMPLATE);
    let mut reply = language.chat(&question(true), &Rules { reasoning_budget: Some(2), ..Rules::default() }).unwrap().1;
    let mut tokens = Vec::new();
    for _ in 0..5 {
        let allowed = allowed(&language, &mut reply);
        let token = if allowed.len() == 1 { allowed[0] } else { b'x'.into() };
        reply.push(token).unwrap();
        tokens.push(token);
    }
    assert_eq!(language.tokenizer().decode(&tokens, true).unwrap(), "xx\n</think>x");
}

#[test]
fn what_cannot_be_enforced_is_refused_with_its_cause() {
    let language = language(XML_TEMPLATE);
    let cases = [
        (Constraint::Regex("(a".into()), "unclosed group"),
        (Constraint::JsonSchema(json!({"type": "colour"})), "colour"),
        (Constraint::Grammar("start: \"a\"".into()), "must be GBNF"),
        (Constraint::Grammar("root ::= other".into()), "no rule other"),
        (Constraint::Grammar("top ::= \"a\"".into()), "no rule root"),
        (Constraint::Grammar("root ::= [a".into()), "ends within"),
        (Constraint::Grammar("root ::= <think>".into()), "tokens such as"),
        (Constraint::Grammar("root ::= (\"a\"".into()), "cannot be enforced"),
        (Constraint::JsonSchema(json!({"$ref": "#/$defs/missing"})), "missing"),
        (Constraint::JsonSchema(json!(7)), "must be an object"),
    ];
    for (constraint, cause) in cases {
        let error = language.completion(&constrained(constraint)).err().unwrap();
        assert!(error.kind().is_user_error() && error.to_string().contains(cause), "{error}");
    }
    let chat = Chat { tool_choice: ToolChoice::Named("erase".into()), ..chat_with_tools() };
    assert!(language.chat(&chat, &Rules::default()).err().unwrap().to_string().contains("erase"));
}

#[test]
fn a_deep_schema_is_compiled_or_refused_whatever_the_caller_s_stack() {
    let language = language(XML_TEMPLATE);
    let compile = |links: usize, levels: usize| {
        let nest = |inner, _| json!({"type": "array", "items": inner});
        let link =
            |index| (format!("d{index}"), (0..levels).fold(json!({"$ref": format!("#/$defs/d{}", index + 1)}), nest));
        let definitions: Value = (0..links).map(link).chain([(format!("d{links}"), json!({"type": "null"}))]).collect();
        language.completion(&constrained(Constraint::JsonSchema(json!({"$ref": "#/$defs/d0", "$defs": definitions}))))
    };
    for (links, levels) in [(2700, 0), (79, 100)] {
        compile(links, levels).unwrap().restrict(&mut vec![0.0; language.tokenizer().vocabulary_size()]).unwrap();
    }
    assert!(compile(20_000, 0).err().unwrap().to_string().contains("more than the limit of 8192"));
}

/// An object with many optional numbers, `p0` and so on, and then the properties of `schema`.
fn widened(count: usize, mut schema: Value) -> Value {
    let own = schema["properties"].as_object().cloned().unwrap_or_default();
    let numbers = (0..count).map(|index| (format!("p{index}"), json!({"type": "integer", "title": index.to_string()})));
    schema["properties"] = numbers.chain(own).collect();
    schema
}

#[test]
fn a_wide_object_admits_what_a_narrow_one_does() {
    let schema = |count, others: &Value| {
        let properties = json!({
            "a": {"type": "string"},
            "never": false,
            "b": {"type": "array", "items": {"anyOf": [{"$ref": "#/$defs/wide"}, {"$ref": "#/$defs/tag"}]}},
            "c": {"allOf": [{"$ref": "#/$defs/tag"}]},
        });
        let wide =
            json!({"type": "object", "properties": properties, "required": ["a"], "additionalProperties": others});
        let tag = json!({"type": "object", "properties": {"t": {"enum": [1]}}, "required": ["t"], "additionalProperties": false});
        json!({"$ref": "#/$defs/wide", "$defs": {"wide": widened(count, wide), "tag": tag}})
    };
    let valid = [
        r#"{"a":""}"#,
        r#"{"p0": 1, "p2": -2, "a": "x", "b": [], "c": {"t": 1}}"#,
        "{\n  \"a\" : \"\",\n  \"b\": [\n    { \"t\": 1 },\n    { \"p1\": 10 , \"a\": \"\" }\n  ]\n}",
    ];
    let invalid = [
        "{}",
        r#"{"p0": 1}"#,
        r#"{"p0": "1", "a": ""}"#,
        r#"{"a": "",}"#,
        r#"{"a": "", "a": null}"#,
        r#"{"a": "", "never": null}"#,
        r#"{"a": "", "b": [{"t": 2}]}"#,
        r#"{"a":  ""}"#,
    ];
    let language = language("");
    for count in [3, 200] {
        for (others, takes_null, takes_number) in
            [(json!(true), true, true), (json!({"type": "null"}), true, false), (json!(false), false, false)]
        {
            let rules = constrained(Constraint::JsonSchema(schema(count, &others)));
            let accepts = |text| accepts(&language, language.completion(&rules).unwrap(), text);
            assert_eq!(valid.map(accepts), [true; 3], "{count} {others}");
            assert_eq!(invalid.map(accepts), [false; 8], "{count} {others}");
            assert_eq!(accepts(r#"{"a": "", "x": null, "y": null}"#), takes_null);
            assert_eq!(accepts(r#"{"a": "", "x": 1}"#), takes_number);
        }
    }
}

#[test]
fn a_wide_tool_is_held_to_its_schema() {
    let tools = tools([json!({"name": "f", "parameters": widened(200, json!({"required": ["p7", "extra"]}))})]);
    let chat = Chat { tools, tool_choice: ToolChoice::Required, ..chat_with_tools() };
    let language = language(PLAIN_TEMPLATE);
    let accepts = |arguments| {
        let call = format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {arguments}}}\n</tool_call>");
        accepts(&language, language.reply(&chat), &call)
    };
    assert!(accepts(r#"{"p7": 1, "p199": 2, "extra": [3]}"#));
    assert!(!accepts(r#"{"p7": 1}"#) && !accepts(r#"{"p8": 1, "extra": 3}"#));
}

#[test]
fn no_wide_object_is_left_to_llguidance() {
    let schema = json!({"type": "array", "items": widened(5000, json!({"type": "object"}))});
    let mut rules = super::rules::Rules::default();
    super::schema::rule(&mut rules, &schema, super::schema::Layout::Free).unwrap();
    assert_eq!((rules.object_work, rules.text.matches("%json").count()), (0, 2));
    let language = language("");
    let reply = language.completion(&constrained(Constraint::JsonSchema(schema))).unwrap();
    assert!(accepts(&language, reply, r#"[{"p4999":1}]"#));
}

#[test]
fn a_grammar_past_llguidance_s_limits_is_refused_by_its_size() {
    let language = language(PLAIN_TEMPLATE);
    for schema in [widened(999, json!({"minProperties": 1})), widened(9999, json!({"patternProperties": {}}))] {
        let error = language.completion(&constrained(Constraint::JsonSchema(schema))).err().unwrap();
        assert!(error.to_string().contains("too many properties"), "{error}");
    }
    let properties =
        |tool| (0..100).map(|index| (format!("p{}", tool + index), json!({"type": "null"}))).collect::<Value>();
    let tool = |index| json!({"name": format!("f{index}"), "parameters": {"properties": properties(index), "additionalProperties": false}});
    let chat = Chat { tools: tools((0..300).map(tool)), tool_choice: ToolChoice::Required, ..chat_with_tools() };
    let error = language.chat(&chat, &Rules::default()).err().unwrap();
    assert!(error.to_string().contains("limit of 65000 symbols"), "{error}");
}

#[test]
fn a_very_long_token_does_not_break_grammars() {
    let names = vec!["a".to_owned(), "b".repeat(4000), "<|im_end|>".to_owned()];
    let mut keys = keys("");
    keys.key("tokenizer.ggml.tokens", names).key("tokenizer.ggml.token_type", vec![1, 1, 3]);
    let language = load(keys.key("tokenizer.ggml.eos_token_id", 2).key("tokenizer.ggml.bos_token_id", 2)).unwrap();
    let mut reply = language.completion(&constrained(Constraint::Regex(".+".into()))).unwrap();
    assert_eq!(allowed(&language, &mut reply), [0]);
}

#[test]
fn a_family_with_other_markers_is_only_data() {
    static FORMAT: ReplyFormat = ReplyFormat {
        signs: &["<my:call>"],
        reasoning: Tags { open: "<my:think>", close: "</my:think>" },
        gap: "\n",
        calls: CallLayout {
            syntax: CallSyntax::Xml,
            open: "<my:call>",
            separator: Some("</my:call><my:call>"),
            close: "</my:call>",
        },
        call_openers: &["<my:call>"],
        call_syntaxes: &[CallSyntax::Xml],
        call_closers: &["</my:call>"],
        result: Tags { open: "<my:result>", close: "</my:result>" },
        ..HERMES
    };
    let mut language = language(&format!("{PLAIN_TEMPLATE}<my:think>"));
    std::sync::Arc::get_mut(&mut language.tokenizer).unwrap().format = &FORMAT;
    let chat = Chat { tool_choice: ToolChoice::Named("now".into()), ..chat_with_tools() };
    assert!(language.render(&chat).unwrap().text.contains("<my:call><function=TOOL_NAME>"));

    let output = "Hm</my:think>\n<my:call><function=now>\n</function></my:call>";
    assert!(accepts(&language, language.reply(&chat), output));
    assert!(!accepts(&language, language.reply(&chat), &output.replace("my:call", "tool_call")));
    let tokens = language.tokenizer().encode(&format!("{output}<tool_call>"), true);
    let calls = vec![("now".into(), json!({}))];
    let expected = Sum { reasoning: "Hm".into(), text: "<tool_call>".into(), calls, ..Sum::default() };
    assert_eq!(Sum::of(language.reply(&chat_with_tools()), &tokens), expected);
}
