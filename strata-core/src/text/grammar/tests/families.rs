//! Each family's replies, as its models write them.

use serde_json::{Value, json};

use super::{accepts, babble, check_call, constrained};
use crate::chat::{Message, Role, ToolChoice};
use crate::text::testing::{PLAIN_TEMPLATE, Sum, chat_with_tools, keys_with, load, tools};
use crate::text::{Chat, Constraint, Language, Rules};

struct Family {
    /// What its template holds.
    signs: &'static str,
    /// Its control tokens, with a space between two.
    tokens: &'static str,
    /// The reasoning `Hm`, and what stands before an answer.
    reasoning: &'static str,
    answer_open: &'static str,
    /// A call of `write` with [`arguments`], and then one of `now` if a turn may have two.
    calls: &'static str,
}

const THINK: &str = "<think>Hm</think>";
const MISTRAL_TOKENS: &str = "[TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK]";
const GLM_TOKENS: &str = "<arg_key> </arg_key> <arg_value> </arg_value>";
const DEEPSEEK_TOKENS: &str =
    "<｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜> <｜tool▁calls▁end｜> ｜DSML｜";

const GEMMA: Family = Family {
    signs: "<|tool_call> <channel|>",
    tokens: "<|channel> <channel|> <|tool_call> <tool_call|> <|\"|> <|tool_response>",
    reasoning: "<|channel>thought\nHm\n<channel|>",
    answer_open: "",
    calls: "<|tool_call>call:write{line:2,path:<|\"|>a.txt<|\"|>,tags:[<|\"|>x<|\"|>],text:<|\"|>7 \"é\"}<|\"|>}<tool_call|>\
        <|tool_call>call:now{}<tool_call|>",
};

const HARMONY: Family = Family {
    signs: "<|channel|> <|message|>",
    tokens: "<|start|> <|end|> <|channel|> <|message|> <|constrain|> <|call|> <|return|>",
    reasoning: "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant",
    answer_open: "<|channel|>final<|message|>",
    calls: "<|channel|>commentary to=functions.write <|constrain|>json<|message|>§",
};

/// `§` stands for the arguments as JSON.
const FAMILIES: [Family; 11] = [
    GEMMA,
    HARMONY,
    Family {
        signs: "<|python_tag|> </think>",
        tokens: "<|python_tag|>",
        reasoning: "<think>\nHm\n</think>\n\n",
        answer_open: "",
        calls: r#"<|python_tag|>{"name": "write", "parameters": §}"#,
    },
    Family {
        signs: "[TOOL_CALLS] </think>",
        tokens: MISTRAL_TOKENS,
        reasoning: "<think>\nHm\n</think>\n\n",
        answer_open: "",
        calls: r#"[TOOL_CALLS][{"name": "write", "arguments": §}, {"name": "now", "arguments": {}}]"#,
    },
    Family {
        signs: "[THINK] [/THINK]",
        tokens: MISTRAL_TOKENS,
        reasoning: "[THINK]Hm[/THINK]",
        answer_open: "",
        calls: "[TOOL_CALLS]write[CALL_ID]a1B2c3D4e[ARGS]§[TOOL_CALLS]now[ARGS]{}",
    },
    Family {
        signs: "<arg_key> </think>",
        tokens: GLM_TOKENS,
        reasoning: "\n<think>Hm</think>\n",
        answer_open: "",
        calls: "<tool_call>write\n<arg_key>path</arg_key>\n<arg_value>a.txt</arg_value>\n<arg_key>text</arg_key>\n\
            <arg_value>7 \"é\"}</arg_value>\n<arg_key>line</arg_key>\n<arg_value>2</arg_value>\n<arg_key>tags</arg_key>\n\
            <arg_value>[\"x\"]</arg_value>\n</tool_call>\n<tool_call>now\n</tool_call>",
    },
    Family {
        signs: "</arg_key><arg_value> </think>",
        tokens: GLM_TOKENS,
        reasoning: THINK,
        answer_open: "",
        calls: "<tool_call>write<arg_key>path</arg_key><arg_value>a.txt</arg_value><arg_key>text</arg_key>\
            <arg_value>7 \"é\"}</arg_value><arg_key>line</arg_key><arg_value>2</arg_value><arg_key>tags</arg_key>\
            <arg_value>[\"x\"]</arg_value></tool_call><tool_call>now</tool_call>",
    },
    Family {
        signs: "<｜tool▁sep｜> ```json </think>",
        tokens: DEEPSEEK_TOKENS,
        reasoning: "<think>\nHm\n</think>\n\n",
        answer_open: "",
        calls: "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>write\n```json\n§\n```<｜tool▁call▁end｜>\n\
            <｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    },
    Family {
        signs: "<｜tool▁sep｜> </think>",
        tokens: DEEPSEEK_TOKENS,
        reasoning: THINK,
        answer_open: "",
        calls: "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>write<｜tool▁sep｜>§<｜tool▁call▁end｜>\
            <｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    },
    Family {
        signs: "｜DSML｜function_calls> </think>",
        tokens: DEEPSEEK_TOKENS,
        reasoning: THINK,
        answer_open: "",
        calls: "<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"write\">\n\
            <｜DSML｜parameter name=\"path\" string=\"true\">a.txt</｜DSML｜parameter>\n\
            <｜DSML｜parameter name=\"text\" string=\"true\">7 \"é\"}</｜DSML｜parameter>\n\
            <｜DSML｜parameter name=\"line\" string=\"false\">2</｜DSML｜parameter>\n\
            <｜DSML｜parameter name=\"tags\" string=\"false\">[\"x\"]</｜DSML｜parameter>\n</｜DSML｜invoke>\n\
            <｜DSML｜invoke name=\"now\">\n</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    },
    Family {
        signs: "<|tool_calls_section_begin|> </think>",
        tokens: "<|tool_calls_section_begin|> <|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|> \
            <|tool_calls_section_end|>",
        reasoning: THINK,
        answer_open: "",
        calls: "<|tool_calls_section_begin|><|tool_call_begin|>functions.write:7<|tool_call_argument_begin|>§\
            <|tool_call_end|><|tool_call_begin|>functions.now:8<|tool_call_argument_begin|>{}<|tool_call_end|>\
            <|tool_calls_section_end|>",
    },
];

fn arguments() -> Value {
    json!({"path": "a.txt", "text": "7 \"é\"}", "line": 2, "tags": ["x"]})
}

impl Family {
    fn language(&self) -> Language {
        load(&keys_with(&format!("{{# {} #}}{PLAIN_TEMPLATE}", self.signs), self.tokens.split(' '))).unwrap()
    }

    fn calls(&self) -> String {
        self.calls.replace('§', &crate::text::json::to_json(&arguments()))
    }
}

fn thinking() -> Chat {
    Chat { thinking: Some(true), ..chat_with_tools() }
}

/// What `output` adds up to, after checking that it does so byte by byte too, and with its calls streamed.
fn read(language: &Language, chat: &Chat, output: &str) -> Sum {
    let sum = |tokens: &[u32], streams_calls| {
        Sum::of(language.chat(chat, &Rules { streams_calls, ..Rules::default() }).unwrap().1, tokens)
    };
    let whole = sum(&language.tokenizer().encode(output, true), false);
    let streams_calls = !whole.calls.is_empty();
    assert_eq!(sum(&Vec::from_iter(output.bytes().map(u32::from)), streams_calls), whole, "{output:?}");
    whole
}

#[test]
fn reasoning_text_and_calls_come_apart_and_fit_the_grammar() {
    for family @ Family { reasoning, answer_open, .. } in &FAMILIES {
        let language = family.language();
        let answer = read(&language, &thinking(), &format!("{reasoning}{answer_open}```a < b```"));
        assert_eq!([answer.reasoning, answer.text], ["Hm", "```a < b```"], "{}", family.signs);

        let output = format!("{reasoning}{}", family.calls());
        let mut calls = vec![("write".into(), arguments())];
        calls.extend(output.contains("now").then(|| ("now".into(), json!({}))));
        let expected = Sum { reasoning: "Hm".into(), calls, ..Sum::default() };
        assert_eq!(read(&language, &thinking(), &output), expected, "{output}");

        let required = Chat { tool_choice: ToolChoice::Required, ..thinking() };
        assert_eq!(
            Sum::of(language.reply(&required), &language.tokenizer().encode(&output, true)),
            expected,
            "{output}"
        );
        for output in [output, family.calls()] {
            assert!(accepts(&language, language.reply(&required), &output), "{output}");
        }
    }
}

#[test]
fn a_required_call_fits_its_tool() {
    let rules = Rules { reasoning_budget: Some(3), ..Rules::default() };
    for family in &FAMILIES {
        let language = family.language();
        for seed in 0..6 {
            let sum = babble(&language, &Chat { tool_choice: ToolChoice::Required, ..thinking() }, &rules, seed);
            assert!(sum.text.is_empty() && !sum.calls.is_empty(), "{}: {sum:?}", family.signs);
            sum.calls.iter().for_each(check_call);
        }
    }
}

#[test]
fn the_model_may_reason_before_an_answer_that_has_a_schema() {
    let rules = Rules { reasoning_budget: None, ..constrained(Constraint::JsonSchema(json!({"const": [1]}))) };
    for family @ Family { reasoning, answer_open, .. } in &FAMILIES {
        let language = family.language();
        let fits = |chat: &Chat, output: &str| accepts(&language, language.chat(chat, &rules).unwrap().1, output);
        let output = format!("{reasoning}{answer_open}[1]");
        assert!(fits(&thinking(), &output) && fits(&thinking(), &format!("{answer_open}[1]")), "{output}");
        assert!(!fits(&thinking(), &output.replace("[1]", "[2]")) && !fits(&thinking(), reasoning), "{output}");
        assert_eq!(fits(&chat_with_tools(), &output), family.signs == HARMONY.signs, "{output}");
        let sum = Sum::of(language.chat(&thinking(), &rules).unwrap().1, &language.tokenizer().encode(&output, true));
        assert_eq!([sum.reasoning, sum.text], ["Hm", "[1]"], "{output}");
    }
}

#[test]
fn a_free_reply_calls_only_allowed_tools_and_fits_the_strict_ones() {
    for family @ Family { reasoning, answer_open, .. } in &FAMILIES {
        let language = family.language();
        let call = |name, arguments: Value| language.tokenizer.format.calls.write([(name, &arguments)].into_iter());
        let good = format!("{reasoning}{}", family.calls());
        let replies =
            [format!("{answer_open}Text"), good, call("write", json!({"line": "x"})), call("writer", json!({}))];
        let fit = |chat: &Chat| replies.each_ref().map(|text| accepts(&language, language.reply(chat), text));
        let mut chat = thinking();
        chat.tools[1].strict = true;
        assert_eq!(fit(&chat), [true, true, true, false], "{}", family.signs);
        chat.tools[0].strict = true;
        assert_eq!(fit(&chat), [true, true, false, false], "{}", family.signs);
        let no_call = Chat { tool_choice: ToolChoice::NO_CALL, ..thinking() };
        assert_eq!(fit(&no_call), [true, false, false, false], "{}", family.signs);
        if language.tokenizer.format.has_bare_calls {
            let bare =
                replies.map(|text| accepts(&language, language.reply(&chat), &text.replace("<|python_tag|>", "")));
            assert_eq!([bare[0], bare[2]], [true, false]);
        }
    }
}

#[test]
fn fuzz_a_written_call_is_read_back_and_a_damaged_one_is_kept() {
    let pieces = ["</arg_value>", "<arg_value>", "<|", "\"", "'", "\\", "\n", " ", "{", "}", ",", ":", "7", "é", "```"];
    for family in &FAMILIES {
        let language = family.language();
        strata_sim::fuzz(12, |random| {
            let text: String = (0..random.usize(..8)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            let arguments = json!({"text": text, "more": {&text: [text, null, -1.5, {}]}, "force": true});
            let output = language.tokenizer.format.calls.write([("write", &arguments)].into_iter());
            assert_eq!(read(&language, &thinking(), &output).calls, [("write".into(), arguments)], "{output}");

            let cut = &output[..output.floor_char_boundary(random.usize(output.len() / 2..output.len()))];
            let sum = Sum::of(language.reply(&thinking()), &language.tokenizer().encode(cut, true));
            assert!(sum.calls.len() == 1 || sum.text == cut, "{cut:?} {sum:?}");
        });
    }
}

#[test]
fn harmony_s_headers_say_what_each_message_is() {
    let language = HARMONY.language();
    let next = "<|end|><|start|>assistant";
    for (output, reasoning, text, calls) in [
        (" to=functions.now<|channel|>commentary json<|message|>{}<|call|>".into(), "", "", 1),
        ("<|channel|>analysis to=now<|message|> {}".into(), "", "", 1),
        (format!("<|channel|>commentary<|message|>On it.{next} to=functions.now<|message|>{{}}"), "", "On it.", 1),
        (
            format!("<|channel|>commentary<|message|>A{next}<|channel|>final <|constrain|>json<|message|>B"),
            "",
            "A\n\nB",
            0,
        ),
        (format!("{}<|channel|>analysis to=python<|message|>1 + 1", HARMONY.reasoning), "Hm\n\n1 + 1", "", 0),
        ("<|channel|>commentary to=assistant<|channel|>analysis<|message|>Hm".into(), "Hm", "", 0),
        ("<|channel|>final<|message|>Send it to=functions.now".into(), "", "Send it to=functions.now", 0),
        (format!("{}<|channel|>fin", HARMONY.reasoning), "Hm", "", 0),
        ("total".to_owned(), "", "total", 0),
    ] {
        let tokens = language.tokenizer().encode(&output, true);
        let sum = Sum::of(language.reply(&thinking()), &tokens);
        assert_eq!((&*sum.reasoning, &*sum.text, sum.calls.len()), (reasoning, text, calls), "{output}");
    }
    let tokenizer = language.tokenizer();
    let [end, call] = ["<|end|>", "<|call|>"].map(|name| tokenizer.encode(name, true)[0]);
    assert!(tokenizer.is_end(call) && !tokenizer.is_end(end) && tokenizer.ends_turn(end));
}

#[test]
fn a_prefill_goes_on_in_the_family_s_own_form() {
    for family @ Family { reasoning, answer_open, .. } in &FAMILIES {
        let language = family.language();
        let mut chat = thinking();
        chat.messages.push(Message { reasoning: Some("Hm".into()), ..Message::new(Role::Assistant, "[") });
        let prompt = language.render(&chat).unwrap().text;
        assert!(prompt.ends_with(&format!("<|im_end|>{reasoning}{answer_open}[")), "{prompt}");
        let rules = constrained(Constraint::JsonSchema(json!({"const": [1]})));
        assert!(accepts(&language, language.chat(&chat, &rules).unwrap().1, "1]"), "{prompt}");
    }
}

#[test]
fn gemma_s_slips_are_forgiven() {
    let language = GEMMA.language();
    let output =
        "A<|channel>thought\n<channel|><channel|><|tool_call>call:f{ 'a b': \"\\\"\", c:None, d: e,}<tool_call|>";
    let calls = vec![("f".into(), json!({"a b": "\"", "c": null, "d": "e"}))];
    assert_eq!(read(&language, &thinking(), output), Sum { text: "A".into(), calls, ..Sum::default() });
}

#[test]
fn gemma_s_notation_is_held_to_nested_and_recursive_schemas() {
    let language = GEMMA.language();
    let children = json!({"type": "array", "items": {"$ref": "#/$defs/node"}, "minItems": 1, "maxItems": 2});
    let node = json!({"properties": {"kids": children, "any": {}, "a:b": {"type": ["integer", "null"]}}});
    let schema = json!({"properties": {"n": {"$ref": "#/$defs/node"}}, "required": ["n"], "$defs": {"node": node}});
    let tools = tools([json!({"name": "f", "parameters": schema})]);
    let chat = Chat { tools, tool_choice: ToolChoice::Required, ..chat_with_tools() };
    let fits =
        |node: &str| accepts(&language, language.reply(&chat), &format!("<|tool_call>call:f{{n:{node}}}<tool_call|>"));
    let good = ["{}", "{kids:[{},{kids:[{}]}]}", "{<|\"|>a:b<|\"|>:null,any:{x:[true,1.5,<|\"|><|\"|>]}}"];
    let bad = ["1", "{kids:[]}", "{kids:[{},{},{}]}", "{other:1}", "{<|\"|>a:b<|\"|>:0.5}"];
    assert_eq!(Vec::from_iter(good.into_iter().chain(bad).filter(|node| fits(node))), good);
}
