//! The flags that hold an answer to a form.

use std::path::PathBuf;

use clap::Args;
use strata_core::{Constraint, Result};

use crate::{console, invalid};

#[derive(Args)]
#[group(multiple = false)]
#[command(next_help_heading = "Form of the answer")]
pub struct Form {
    /// JSON that fits this schema; {} allows any
    #[arg(long, value_name = "JSON|FILE")]
    json_schema: Option<String>,
    /// Text that matches this regular expression
    #[arg(long, value_name = "PATTERN", allow_hyphen_values = true)]
    regex: Option<String>,
    /// Text that fits this GBNF grammar
    #[arg(long, value_name = "FILE")]
    grammar: Option<PathBuf>,
}

impl Form {
    pub fn constraint(&self) -> Result<Option<Constraint>> {
        let read = |file: &_| console::read(file);
        Ok(Some(match self {
            Self { json_schema: Some(schema), .. } => {
                let text = if schema.trim_start().starts_with('{') { schema.clone() } else { read(schema.as_ref())? };
                let schema = serde_json::from_str(&text).map_err(|cause| invalid(format!("--json-schema: {cause}")))?;
                Constraint::JsonSchema(schema)
            }
            Self { regex: Some(pattern), .. } => Constraint::Regex(pattern.clone()),
            Self { grammar: Some(file), .. } => Constraint::Grammar(read(file)?),
            _ => return Ok(None),
        }))
    }
}
