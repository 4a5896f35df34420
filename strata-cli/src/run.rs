//! `strata run`: one answer.

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use clap::Args;
use strata_core::{Error, Image, Input, Message, Request, Response, Result, Role};

use crate::constraint::Form;
use crate::sampling::Sampling;
use crate::{Context, answer, console, invalid, piped};

#[derive(Args)]
pub struct Arguments {
    /// What to ask; text on standard input is put before it
    prompt: Option<String>,
    /// An OpenAI-style chat or completion request, in place of a prompt; - is standard input
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "system", "raw"])]
    request: Option<PathBuf>,
    /// A system message [default: the run config's system_prompt]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long, conflicts_with = "system")]
    raw: bool,
    /// A PNG, JPEG, WebP or GIF file to show before the prompt; it may be given several times
    #[arg(long, value_name = "FILE", conflicts_with_all = ["request", "raw"])]
    image: Vec<PathBuf>,
    /// Print one OpenAI-style response
    #[arg(long)]
    json: bool,
    /// With --json, give each token's log-probability and so many alternatives
    #[arg(long, value_name = "N", requires = "json")]
    logprobs: Option<usize>,
    #[command(flatten)]
    form: Form,
    #[command(flatten)]
    sampling: Sampling,
}

pub fn run(context: &Context, arguments: &Arguments) -> Result<()> {
    let constraint = arguments.form.constraint()?;
    let images = arguments.image.iter().map(|path| Image::open(path)).collect::<Result<Vec<_>>>()?;
    let (engine, mut request) = match &arguments.prompt {
        // The wait for piped text passes while the model loads.
        Some(prompt) if !prompt.is_empty() => {
            let start = Instant::now();
            let engine = context.open()?;
            let text = piped::read_if_any(start)?;
            let text = text.trim_end_matches(['\r', '\n']);
            (
                engine,
                arguments.ask(if text.is_empty() { prompt.clone() } else { format!("{text}\n\n{prompt}") }, images),
            )
        }
        _ => {
            let request = arguments.read(images)?;
            (context.open()?, request)
        }
    };
    arguments.sampling.apply(&mut request);
    request.constraint = constraint.or(request.constraint);
    request.logprobs = arguments.logprobs.or(request.logprobs);
    if !arguments.json {
        return answer::show(&engine, &request, &AtomicBool::default()).map(drop);
    }
    let mut response = Response::new(&engine, &request);
    engine
        .submit(&request)?
        .read_all(|event| response.collect_json(event).map_or(Ok(()), console::print_line))
        .map(drop)
}

impl Arguments {
    fn read(&self, images: Vec<Image>) -> Result<Request> {
        if let Some(path) = &self.request {
            let about_file = |error: Error| Error::new(error.kind(), format!("{}: {error}", console::name(path)));
            return Request::from_json(&console::read(path)?).map_err(about_file);
        }
        let prompt = piped::read()?;
        if prompt.is_empty() && images.is_empty() {
            return Err(invalid("the prompt is empty; give one as an argument, on standard input or with --request"));
        }
        Ok(self.ask(prompt, images))
    }

    fn ask(&self, prompt: String, images: Vec<Image>) -> Request {
        if self.raw {
            return Request::new(Input::Text(prompt));
        }
        let system = self.system.iter().map(|text| Message::new(Role::System, text));
        Request::new(Input::Chat(
            Vec::from_iter(system.chain([Message::new(Role::User, prompt).after_images(images)])).into(),
        ))
    }
}
