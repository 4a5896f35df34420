//! Between text and tokens: prompts on the way in, typed parts of a reply on the way out.

mod calls;
mod cancel;
mod chat;
mod families;
mod format;
mod grammar;
mod json;
mod reply;
mod stack;
#[cfg(test)]
mod testing;
mod tokenizer;
mod tools;

use std::sync::{Arc, OnceLock};

pub use cancel::Cancellation;
pub use chat::{Chat, Prompt, Template};
use format::Opening;
pub use grammar::Constraint;
use grammar::{Grammar, GrammarCompiler};
use reply::Parser;
pub use reply::{Part, Reply};
use stack::with_large_stack;
pub use tokenizer::{ScopeId, TOKEN_CACHE_BYTES, Tokenizer};
use tools::Signature;

use crate::Result;
use crate::chat::ToolChoice;

pub const TEMPLATE_KEY: &str = "tokenizer.chat_template";
/// Some files have another template for chats with tools.
pub const TOOLS_TEMPLATE_KEY: &str = "tokenizer.chat_template.tool_use";

/// What a request demands of the reply.
#[derive(Debug, Clone, Default)]
pub struct Rules {
    /// The answer ends before the first of these. They do not apply within reasoning or a tool call.
    pub stop: Vec<String>,
    /// These end the reply anywhere.
    pub stop_tokens: Vec<u32>,
    /// The string or token that ends the answer is a part of it.
    pub keeps_stop: bool,
    /// Nothing but a grammar ends the reply before it has so many tokens.
    pub min_tokens: usize,
    /// A call comes in pieces, as it is written.
    pub streams_calls: bool,
    pub constraint: Option<Constraint>,
    /// The most tokens of reasoning, after which the model is made to answer.
    pub reasoning_budget: Option<usize>,
}

/// All that a model file says about text. Any thread may use it.
pub struct Language {
    tokenizer: Arc<Tokenizer>,
    /// A model with a missing or broken template can still complete text.
    template: Result<Template>,
    /// Built for the first request that needs it, as it indexes the whole vocabulary.
    compiler: OnceLock<Result<GrammarCompiler>>,
}

impl Language {
    pub fn new(tokenizer: Tokenizer, template: Result<Template>) -> Self {
        Self { tokenizer: Arc::new(tokenizer), template, compiler: OnceLock::new() }
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// What ends the model's reasoning. A template that provides for reasoning holds it.
    pub fn reasoning_end(&self) -> &'static str {
        self.tokenizer.format.reasoning.close
    }

    /// The prompt that asks for the assistant's next turn.
    pub fn render_until(&self, chat: &Chat, cancellation: &Cancellation) -> Result<Prompt> {
        chat.callable_tools()?;
        Ok(self.template()?.render(chat, &self.tokenizer, None, cancellation)?.prompt)
    }

    /// A chat's prompt, and the reader of the reply to it. What `scope` has sent before is not tokenized again.
    pub fn chat_until(
        &self,
        chat: &Chat,
        rules: &Rules,
        scope: Option<&ScopeId>,
        cancellation: &Cancellation,
    ) -> Result<(Vec<u32>, Reply)> {
        let tools = chat.callable_tools()?;
        let rendered = self.template()?.render(chat, &self.tokenizer, scope, cancellation)?;
        let must_call = chat.tool_choice.requires_call();
        let is_shaped = must_call || rules.constraint.is_some();
        let opening = match rendered.opening {
            Opening::WithinAnswer(_) if must_call => Opening::Answer,
            opening => opening,
        };
        let may_reason = is_shaped && rendered.may_reason;
        let limits_calls = chat.allowed_names().is_some();
        let grammar = if is_shaped {
            let constraint = rules.constraint.as_ref().filter(|_| !must_call);
            Some(self.shaping_grammar(chat, &tools, constraint, &opening, may_reason, cancellation)?)
        } else if limits_calls || tools.iter().any(|tool| tool.strict) {
            let mut definitions = grammar::Rules::default();
            let start = self.tokenizer.format.free_reply_grammar(&mut definitions, &tools)?;
            Some(self.compile(definitions, &start, cancellation)?)
        } else {
            None
        };
        let mut parser = Parser::for_chat(self.tokenizer.format, tools, &opening, is_shaped);
        parser.limits_calls = limits_calls;
        let mut reply = Reply::new(self.tokenizer.clone(), parser, grammar, rules, chat.single_call)?;
        if may_reason {
            reply.allow_reasoning()?;
        }
        Ok((rendered.prompt.tokens, reply))
    }

    /// The grammar of an answer that fits the constraint, or else is nothing but calls.
    fn shaping_grammar(
        &self,
        chat: &Chat,
        tools: &[Signature],
        constraint: Option<&Constraint>,
        opening: &Opening,
        may_reason: bool,
        cancellation: &Cancellation,
    ) -> Result<Grammar> {
        let format = self.tokenizer.format;
        let mut definitions = grammar::Rules::default();
        let several = !chat.single_call && !matches!(chat.tool_choice, ToolChoice::Named(_));
        let may_call = !tools.is_empty() && !matches!(opening, Opening::WithinAnswer(_));
        let calls = may_call.then(|| format.calls.grammar(&mut definitions, tools, several)).transpose()?;
        let (gap, lead) = match opening {
            Opening::Answer if !may_reason => ("", format.answer_open),
            Opening::SpacedAnswer => ("", " "),
            Opening::WithinAnswer(_) => ("", ""),
            _ => (format.gap, format.answer_open),
        };
        let start = grammar::start(&mut definitions, gap, lead, constraint, calls)?;
        let mut grammar = self.compile(definitions, &start, cancellation)?;
        if let Opening::WithinAnswer(begun) = opening {
            grammar.skip(begun)?;
        }
        Ok(grammar)
    }

    /// The reader of a reply to raw text or tokens: all of it is text.
    pub fn completion_until(&self, rules: &Rules, cancellation: &Cancellation) -> Result<Reply> {
        let compile = |constraint| {
            let mut definitions = grammar::Rules::default();
            let start = grammar::start(&mut definitions, "", "", Some(constraint), None)?;
            self.compile(definitions, &start, cancellation)
        };
        let grammar = rules.constraint.as_ref().map(compile).transpose()?;
        Reply::new(self.tokenizer.clone(), Parser::for_text(self.tokenizer.format), grammar, rules, false)
    }

    fn template(&self) -> Result<&Template> {
        self.template.as_ref().map_err(Clone::clone)
    }

    fn compile(&self, rules: grammar::Rules, start: &str, cancellation: &Cancellation) -> Result<Grammar> {
        cancellation.check()?;
        with_large_stack(|| {
            let compiler = self.compiler.get_or_init(|| GrammarCompiler::new(self.tokenizer.clone()));
            compiler.as_ref().map_err(Clone::clone)?.compile(rules, start, cancellation)
        })?
    }
}
