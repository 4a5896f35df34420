//! Binds the weights of feed-forward networks and mixtures of them.

use super::binder::Binder;
use crate::Result;
use crate::backend::{Activation, ExpertRows, Ffn, Moe, Router};
use crate::gguf::Rows;
use crate::quant::Format;

/// `suffix` follows `ffn_gate`, `ffn_up` and `ffn_down` in the tensors' names.
pub fn dense(binder: &mut Binder, suffix: &str, hidden: usize, activation: Activation) -> Result<Ffn> {
    let width = binder.width()?;
    let ffn = Ffn {
        gate: binder.matrix(&format!("ffn_gate{suffix}"), width, hidden)?,
        up: binder.matrix(&format!("ffn_up{suffix}"), width, hidden)?,
        down: binder.matrix(&format!("ffn_down{suffix}"), hidden, width)?,
        activation,
    };
    binder.loader.declare_ffn(&ffn);
    Ok(ffn)
}

/// Experts with hidden layers of `hidden` values, under a softmax over the chosen.
pub fn routed(binder: &mut Binder, hidden: usize, activation: Activation) -> Result<Moe> {
    let width = binder.width()?;
    let count = binder.size("expert_count")?;
    let used = binder.size("expert_used_count")?;
    binder.check(used <= count, format_args!("a token cannot use {used} of {count} experts"))?;

    let sources =
        if binder.has("ffn_gate.0")? { apart(binder, hidden, count) } else { stacked(binder, hidden, count) }?;
    let router = Router::top_k(binder.linear("ffn_gate_inp", width, count)?, used);
    let experts = binder.loader.declare_experts(sources, used, activation);
    Ok(Moe { activation, ..Moe::new(router, experts) })
}

/// The experts of a file that has each of their matrices in one tensor for the layer.
fn stacked(binder: &Binder, hidden: usize, count: usize) -> Result<Vec<ExpertRows>> {
    let width = binder.width()?;
    // Either way, expert e's gate starts at row e * stride of one tensor, and its up likewise.
    let (gates, ups, stride) = if binder.has("ffn_gate_up_exps")? {
        let both = binder.matrix_rows("ffn_gate_up_exps", &[width, 2 * hidden, count])?;
        (both.clone(), both.slice(hidden..both.count), 2 * hidden)
    } else {
        let shape = [width, hidden, count];
        (binder.matrix_rows("ffn_gate_exps", &shape)?, binder.matrix_rows("ffn_up_exps", &shape)?, hidden)
    };
    let downs = binder.matrix_rows("ffn_down_exps", &[hidden, width, count])?;
    let biases = binder.has("ffn_down_exps.bias")?.then(|| biases(binder, hidden, count)).transpose()?;
    let own_bias = |all: &Rows, expert: usize| all.slice(expert * all.count / count..(expert + 1) * all.count / count);
    let source = |expert: usize| ExpertRows {
        biases: biases.as_ref().map(|all| all.each_ref().map(|all| own_bias(all, expert)).into()),
        gate: gates.slice(expert * stride..expert * stride + hidden),
        up: ups.slice(expert * stride..expert * stride + hidden),
        down: downs.slice(expert * width..(expert + 1) * width),
    };
    Ok((0..count).map(source).collect())
}

/// Those of all experts' gate, up and down, each as one column.
fn biases(binder: &Binder, hidden: usize, count: usize) -> Result<[Rows; 3]> {
    let column = |name: &str, len: usize| {
        let rows = binder.rows(name, &[len, count])?;
        binder.check(rows.format == Format::F32, format_args!("tensor {} is not F32", rows.name))?;
        Ok(Rows { count: len * count, columns: 1, ..rows })
    };
    let down = column("ffn_down_exps.bias", binder.width()?)?;
    Ok([column("ffn_gate_exps.bias", hidden)?, column("ffn_up_exps.bias", hidden)?, down])
}

/// The experts of a file that has tensors for each, as the first Mixtral files do.
fn apart(binder: &Binder, hidden: usize, count: usize) -> Result<Vec<ExpertRows>> {
    let width = binder.width()?;
    let source = |expert: usize| {
        let rows = |name: &str, shape: &[usize]| binder.matrix_rows(&format!("{name}.{expert}"), shape);
        let (gate, up) = (rows("ffn_gate", &[width, hidden])?, rows("ffn_up", &[width, hidden])?);
        Ok(ExpertRows::new(gate, up, rows("ffn_down", &[hidden, width])?))
    };
    let sources = (0..count).map(source).collect::<Result<Vec<_>>>()?;
    for (first, other) in sources.iter().flat_map(|source| sources[0].matrices().into_iter().zip(source.matrices())) {
        binder.check(
            first.format == other.format,
            format_args!("tensor {} is not {:?}, as the layer's first expert is", other.name, first.format),
        )?;
    }
    Ok(sources)
}
