//! No template ends the process, and the checks that see to it change no result.

use minijinja::Environment;
use minijinja::value::Serde;
use serde_json::json;

use super::{Program, TOO_MUCH_WORK};
use crate::Result;
use crate::text::Cancellation;

fn render(source: &str) -> Result<String> {
    let messages = [json!({"role": "user", "content": "a b"}), json!({"role": "tool", "content": "c", "n": [1, 2.5]})];
    Program::compile(source)?.render(messages.iter(), [].into_iter(), &Cancellation::default())
}

#[track_caller]
fn assert_refused(source: &str, cause: &str) {
    let error = render(source).map(|text| text.len()).expect_err(source);
    assert!(error.kind().is_user_error() && error.to_string().contains(cause), "{source:.200}: {error:.200}");
}

/// Each reads the whole of `x`.
const READS: [&str; 14] = [
    "x",
    "x ~ ''",
    "x == x",
    "x < x",
    "x in 'a'",
    "{}[x]",
    "x | string",
    "x | tojson",
    "x | pprint",
    "[x] | join",
    "[x, x] | unique",
    "'{}'.format(x)",
    "x is startingwith('a')",
    "raise_exception(x)",
];

/// `fixtures/make_templates.py` has transformers write the expected texts. Null stands for an error.
#[test]
fn templates_render_as_in_transformers() {
    let fixture = std::fs::read(strata_sim::repository().join("fixtures/templates.json")).unwrap();
    let fixture: serde_json::Value = serde_json::from_slice(&fixture).unwrap();
    for (source, expected) in fixture["templates"].as_object().unwrap() {
        let variables = fixture["variables"].as_object().unwrap().iter().map(|(name, value)| (name.as_str(), value));
        let rendered = Program::compile(source).unwrap().render([].into_iter(), variables, &Cancellation::default());
        assert_eq!(rendered.as_deref().ok(), expected.as_str(), "{source}: {rendered:?}");
    }
}

#[test]
fn every_line_end_is_read_as_jinja_reads_it() {
    assert_eq!(render("a\r\nb\rc{{ 'd\r\ne\\r' }}").unwrap(), "a\nb\ncd\ne\r");
}

#[test]
fn checks_change_no_result() {
    let sources = [
        "{{ messages }}{{ messages[1:] }}{{ messages[::-1][0].n }}{{ messages + [1] }}{{ (1, 2) + (3,) }}{{ [0] * 3 }}",
        "{{ 2 * 3 * -4 }}{{ 7 // 2 * 2 }}{{ 2 * 3 ** 2 }}{{ 3 * 'ab' }}{{ 1.5 * 2 }}{{ '*' }} * {{ range(*[1, 3]) | list }}",
        "{% for m in messages if m.role != 'tool' %}{{ loop.index }}{{ m.content.split() }}{% else %}-{% endfor %}",
        "{% for m in messages %}{{ loop.changed(m.role) }}{{ loop.cycle(1, 2) }}{{ loop.nextitem }}{% break %}{% endfor %}",
        "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) ~ ';' if x is sequence else x }}{% endfor %}",
        "{% macro f(s, l, n=2) %}{% set s.n = s.n + n * l.index %}{{ caller() if caller }}{% endmacro %}\
         {% set s = namespace(n=0) %}{% for m in messages %}{% call f(s, l=loop) %}c{% endcall %}{% endfor %}{{ s.n }}",
        "{% for key, value in messages[1].items() %}{{ key }}={{ value }}{% endfor %}{{ messages[0] | dictsort }}",
        "{% for group in messages | groupby('role') %}{{ group.grouper }}{{ group.list | length }}{% endfor %}",
        "{{ messages | selectattr('role', 'eq', 'user') | map(attribute='content') | map('upper') | join(*['-']) }}",
        "{{ 1 < 2 < 3 }}{{ 'n' in messages[1] }}{{ messages[1].n == [1, 2.5] }}{{ none or 'a' and {'k': (1,)}.get('k') }}",
        "{% set x | trim %} {{ '{}-{:>3}'.format(1, 'a') }} {% endset %}{{ x }}{% filter upper %}a{% endfilter %}",
    ];
    let mut plain = Environment::new();
    plain.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    let messages = json!([{"role": "user", "content": "a b"}, {"role": "tool", "content": "c", "n": [1, 2.5]}]);
    for source in sources {
        assert_eq!(render(source).unwrap(), plain.render_str(source, Serde(json!({"messages": messages}))).unwrap());
    }
}

#[test]
fn nothing_can_hold_itself() {
    let values = ["s", "[s]", "(s,)", "{'a': s}", "{s: 1}", "dict(a=s)", "namespace(a=s)", "[1] | batch(2, s)", "loop"];
    for value in values {
        let source = format!("{{% set s = namespace() %}}{{% for _ in [1] %}}{{% set s.t = {value} %}}{{% endfor %}}");
        assert_refused(&source, "cannot be stored");
    }
    assert_refused("{% for _ in [1] %}{{ loop.changed(loop) }}{% endfor %}", "cannot be stored");
}

#[test]
fn a_loop_cannot_build_deep_nesting_or_double_a_value() {
    let steps = ["[s.t]", "(s.t,)", "{'a': s.t}", "{s.t: 1}", "dict(a=s.t)", "s.t | batch(1)", "s.t | zip([1])"];
    for step in steps.into_iter().chain(["[s.t, s.t]", "s.t + s.t", "s.t * 2", "s.t ~ s.t", "s.t | chain(s.t)"]) {
        let repeat = format!("{{% for _ in range(99999) %}}{{% set s.t = {step} %}}{{% endfor %}}");
        assert_refused(&format!("{{% set s = namespace(t=['a' * 999]) %}}{repeat}"), TOO_MUCH_WORK);
    }
    assert_refused("{% macro f(x) %}{{ f([x, x]) }}{% endmacro %}{{ f(1) }}", TOO_MUCH_WORK);
}

#[test]
fn views_of_views_do_not_pile_up() {
    for view in ["s.t[:]", "s.t | reverse", "s.t * 1", "s.t | chain([])", "s.t | map('reverse')"] {
        let repeat = format!("{{% for _ in range(99999) %}}{{% set s.t = {view} %}}{{% endfor %}}");
        assert_eq!(render(&format!("{{% set s = namespace(t=[[1]]) %}}{repeat}{{{{ s.t }}}}")).unwrap(), "[[1]]");
    }
}

#[test]
fn a_namespace_that_has_grown_too_large_is_not_read() {
    let fields: String = (0..99).map(|index| format!("{{% set x.field{index} = text %}}")).collect();
    for read in READS {
        let source = format!("{{% set x = namespace() %}}{{% set text = 'a' * 999999 %}}{fields}{{{{ {read} }}}}");
        assert!(render(&source).is_err(), "{read}");
    }
}

#[test]
fn reading_a_large_value_again_and_again_runs_out() {
    for read in ["x == x", "x is eq(x)", "{'a': 1}[x]", "{x: 1}", "[x] | select('eq', x)"] {
        let repeat = format!("{{% for _ in range(999) %}}{{% set y = {read} %}}{{% endfor %}}");
        assert_refused(&format!("{{% set x = ['a' * 999999] * 9 %}}{repeat}"), TOO_MUCH_WORK);
    }
}

#[test]
fn one_operation_cannot_take_all_the_memory_or_time() {
    let expressions = [
        "(['abcdefghijklmnopqrstuvwxyz'] * 99999999) ~ ''",
        "99999999 * ['abcdefghijklmnopqrstuvwxyz'] == []",
        "('{0}' * 99999).format(text)",
        "'{:9999999999}'.format('a')",
        "'%9999999999s' | format('a')",
        "text.split('a')",
        "[text] | map('split', 'a')",
        "('\n' * 9999999).splitlines()",
        "text.strip('b' * 99999 ~ 'a')",
        "text.replace('a', text)",
        "(['a'] * 9999) | map('replace', 'a', text)",
        "range(9999) | join(text)",
        "text.join(range(9999))",
        "'a\nb' | indent(9999999999)",
        "([[1]] * 9999) | map('batch', 9999999, 0)",
        "([[1]] * 99999) | sum(start=[])",
        "range(99999) | select('in', [0] * 99999)",
        "strftime_now('%255d' * 999999)",
        "'%9999999999s' % 'a'",
        "('%(a)s' * 99999) % {'a': text}",
        "('{a}' * 99999).format_map({'a': text})",
        "text.rsplit(sep='a')",
        "'a'.zfill(9999999999)",
        "'a' | center(9999999999)",
        "'\t'.expandtabs(9999999999)",
        "('a\n' * 999999) | indent(9999)",
        "text | wordwrap(1, wrapstring=text)",
        "('www.a ' * 9999) | urlize(target=text)",
        "[1] | batch(linecount=9999999999, fill_with=0)",
        "dict.fromkeys(text)",
        "lipsum(9999999999)",
    ];
    for expression in expressions {
        assert_refused(&format!("{{% set text = 'a' * 9999999 %}}{{{{ {expression} }}}}"), TOO_MUCH_WORK);
    }
    let nest = "{% set s = namespace(t=[0] * 999999) %}{% for _ in range(200) %}{% set s.t = [s.t] %}{% endfor %}";
    for filter in ["pprint", "tojson(indent=16)"] {
        assert_refused(&format!("{nest}{{{{ s.t | {filter} }}}}"), TOO_MUCH_WORK);
    }
    assert_refused("{% for a in range(99999) %}{% for b in range(99999) %}x{% endfor %}{% endfor %}", TOO_MUCH_WORK);
    assert_refused("{{ 'a' | map(*['map'] * 999999) }}", "too many arguments");
    assert_refused("{{ cycler(namespace()) }}", "strings or numbers");
    assert_refused("{{ debug() }}", "unknown");
    assert_refused("{% for _ in [1] %}{{ loop.cycle() }}{% endfor %}", "missing argument");
}

#[test]
fn tojson_takes_the_options_of_json_dumps() {
    for (options, expected) in [
        ("", r#"{"z": ["ü😀", [], {}], "k": {"b": 1, "a": 2}}"#),
        ("separators=(',', ':'), ensure_ascii=false, indent=none", r#"{"z":["ü😀",[],{}],"k":{"b":1,"a":2}}"#),
        ("sort_keys=true, ensure_ascii=true", r#"{"k": {"a": 2, "b": 1}, "z": ["\u00fc\ud83d\ude00", [], {}]}"#),
        ("indent=1", "{\n \"z\": [\n  \"ü😀\",\n  [],\n  {}\n ],\n \"k\": {\n  \"b\": 1,\n  \"a\": 2\n }\n}"),
    ] {
        let source = format!("{{{{ {{'z': ['ü😀', [], {{}}], 'k': {{'b': 1, 'a': 2}} }} | tojson({options}) }}}}");
        assert_eq!(render(&source).unwrap(), expected);
    }
    assert_refused("{{ [1, 2] | tojson(separators=(',' * 99999, ':')) }}", TOO_MUCH_WORK);
}

#[test]
fn deep_syntax_is_compiled_or_refused() {
    assert_eq!(render(&format!("{{{{ 0{} }}}}", "+1".repeat(1000))).unwrap(), "1000");
    assert_eq!(render(&format!("{{%if 0%}}{}{{%else%}}x{{%endif%}}", "{%elif 0%}".repeat(13_000))).unwrap(), "x");
    for operator in ["-", "not ", "x+", "x.", "x if x else "] {
        assert_refused(&format!("{{{{ {}x }}}}", operator.repeat(9999)), "longer than the limit of 2048 tokens");
    }
    assert_refused(&format!("{{{{ {} }}}}", "[".repeat(999)), "recursion");
    assert_refused(&"{% if x %}".repeat(9999), "recursion");
    assert_refused("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion");
    assert_refused("{% for x in [1] recursive %}{{ loop([1]) }}{% endfor %}", "recursion");
    assert_refused(&" ".repeat(200_000), "longer than the limit of 131072 bytes");
}

#[test]
fn a_list_can_grow_by_one_for_each_of_a_thousand_long_messages() {
    let source = "{% set s = namespace(seen=[]) %}{% for m in messages %}{% set s.seen = s.seen + [m] %}{% endfor %}\
                  {{ s.seen | length }}";
    let messages = vec![json!({"role": "user", "content": "word ".repeat(999)}); 1000];
    let rendered = Program::compile(source).unwrap().render(messages.iter(), [].into_iter(), &Cancellation::default());
    assert_eq!(rendered.unwrap(), "1000");
}

#[test]
fn a_long_chat_has_fuel_to_go_through_its_messages_for_each_one() {
    let source = "{% for m in messages %}{% set line = 'a' * 400 * messages | length %}{% endfor %}done";
    let render = |source: &str, count| {
        Program::compile(source)?.render(vec![json!({}); count].iter(), [].into_iter(), &Cancellation::default())
    };
    assert_eq!(render(source, 1200).unwrap(), "done");
    assert_eq!(render(source, 9000).unwrap_err().to_string(), TOO_MUCH_WORK);
}
