//! The commands that load no weights: `tokenize`, `plan` and `settings`.

use clap::Args;
use serde_json::{Value, json};
use strata_core::{Device, Plan, Result, Setting, Tokenizer};

use crate::{Context, console};

#[derive(Args)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn tokenize(context: &Context) -> Result<()> {
    context.config.warnings().for_each(console::warn);
    let tokenizer = Tokenizer::open(&context.config)?;
    let ids = tokenizer.encode(&console::read("-".as_ref())?, false);
    console::print_line(serde_json::to_string(&ids).expect("numbers can be written as JSON"))
}

pub fn plan(context: &Context, format: &Format) -> Result<()> {
    let plan = Plan::new(&context.config, &context.log)?;
    if format.json {
        console::print_line(json!(plan))?;
        return plan.check();
    }
    let size = |bytes: u64| format!("{:.2} GiB", bytes as f64 / f64::from(1 << 30));
    let [ram, experts, cache, requests] =
        [plan.ram_bytes, plan.expert_ram_bytes, plan.cache_ram_bytes, plan.request_ram_bytes].map(size);
    let offloaded = (plan.offloaded_dense_bytes > 0)
        .then(|| ("Dense weights", format!("{} outside VRAM", size(plan.offloaded_dense_bytes))));
    let rows = [
        ("Model", format!("{} ({})", plan.model, plan.architecture)),
        ("Device", plan.device.clone()),
        ("Context", format!("{} of the model's {}, {} at once", plan.context, plan.trained_context, plan.parallel)),
        ("Draft head", if plan.draft_head { "yes" } else { "no" }.into()),
        ("RAM", format!("at most {ram} (experts {experts}, prefix cache {cache}, requests {requests})")),
        ("VRAM", size(plan.vram_bytes)),
        ("Experts", format!("{} of {} in VRAM", plan.experts_in_vram, plan.experts)),
    ];
    let fits = ("Fits", if plan.fits { "yes".into() } else { format!("no, by {}", size(plan.missing_ram_bytes)) });
    let rows = rows.into_iter().chain(offloaded).chain([fits]);
    console::print_table(&Vec::from_iter(rows.map(|(name, value)| vec![name.into(), value])))?;
    plan.check()
}

pub fn settings(context: &Context, format: &Format) -> Result<()> {
    context.config.warnings().for_each(console::warn);
    let device = Device::list(&context.config)?.into_iter().find(|device| device.selected);
    let settings = device.map_or_else(|| context.config.settings(), |device| device.settings(&context.config))?;
    if format.json {
        let entry = |Setting { key, env, value, accepts, source, output, help, .. }: &Setting| {
            json!({
                "key": key, "env": env, "value": value, "source": source.name(), "output": output.name(),
                "accepts": accepts, "help": help
            })
        };
        return console::print_line(settings.iter().map(entry).collect::<Value>());
    }
    if let Some(path) = context.config.path() {
        console::note(format_args!("run config: {}", path.display()));
    }
    let row =
        |setting: &Setting| [setting.key, setting.source.name(), setting.output.name(), &setting.value].map(Into::into);
    let rows = [["KEY", "SOURCE", "OUTPUT", "VALUE"].map(Into::into)].into_iter().chain(settings.iter().map(row));
    console::print_table(&rows.map(Vec::from).collect::<Vec<_>>())
}
