//! The ways in which Strata's own kernels cut a matmul into blocks. Those of one [`Route`] all give the same bits.

use std::fmt;

use super::table::{Subject, Target, parse_size};
use crate::Result;
use crate::error::{ensure, error};
use crate::gpu::args::*;
use crate::quant::Format;

/// How a format's groups are scaled in `kernels/gemm_bytes.cu`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scaling {
    Plain,
    /// Plain too, with a kernel of its own.
    OnlyQ2_0,
    BySixteen,
    WithMinima,
    OnlyNvfp4,
}

impl Scaling {
    /// Each with what it adds to a kernel's name.
    pub const ALL: [(Self, &str); 5] = [
        (Self::Plain, ""),
        (Self::OnlyQ2_0, "_q2_0"),
        (Self::BySixteen, "_by_sixteen"),
        (Self::WithMinima, "_with_minima"),
        (Self::OnlyNvfp4, "_nvfp4"),
    ];

    /// `None` if the format has no MMQ kernel.
    pub fn of(format: Format) -> Option<Self> {
        use Format::*;
        match format {
            F32 | F16 | BF16 | Q2_K => None,
            Q2_0 => Some(Self::OnlyQ2_0),
            NVFP4 => Some(Self::OnlyNvfp4),
            Q4_1 | Q5_1 | Q4_K | Q5_K => Some(Self::WithMinima),
            Q3_K | Q6_K | IQ2_XS | IQ2_S | IQ1_M => Some(Self::BySixteen),
            _ => Some(Self::Plain),
        }
    }
}

/// The arithmetic of a matmul. The settings decide it, and never a table.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Route {
    Bytes(Scaling),
    /// FP16, with the weights unpacked block by block.
    Halves,
    /// FP16, with room to expand the weights once.
    Expanded,
}

#[derive(Clone, Copy)]
pub enum Form {
    /// With the vectors of a block.
    Bytes(usize),
    Halves,
    Expanded(ExpandedTile),
    /// The same on Hopper's own instructions.
    Warpgroup(ExpandedTile),
    /// `Halves` on those instructions, for Q2_0, with the vectors of a block.
    WarpgroupQ2(usize),
}

/// Its kernel is `gemm_` and its name. A build has those that suit its architecture.
#[derive(Clone, Copy)]
pub struct Tile {
    pub name: &'static str,
    pub form: Form,
}

impl Tile {
    pub const BYTES: Self = Self { name: "bytes", form: Form::Bytes(GEMM_VECTORS) };
    pub const NARROW: Self = Self { name: "bytes_narrow", form: Form::Bytes(GEMM_VECTORS / 2) };
    pub const HALVES: Self = Self { name: "halves", form: Form::Halves };
    pub const EXPANDED: Self = Self::expanded("expanded", EXPANDED);
    const LEAN: Self = Self::expanded("expanded_lean", EXPANDED_LEAN);
    const DEEP: Self = Self::expanded("expanded_deep", EXPANDED_DEEP);
    const LARGE: Self = Self::expanded("expanded_large", EXPANDED_LARGE);
    const SMALL: Self = Self::expanded("expanded_small", EXPANDED_SMALL);
    const WARPGROUP: Self = Self { name: "warpgroup", form: Form::Warpgroup(WARPGROUP) };
    const WARPGROUP_DEEP: Self = Self { name: "warpgroup_deep", form: Form::Warpgroup(WARPGROUP_DEEP) };
    const WARPGROUP_NARROW: Self = Self { name: "warpgroup_narrow", form: Form::Warpgroup(WARPGROUP_NARROW) };
    pub const Q2_0: Self = Self { name: "warpgroup_q2_0", form: Form::WarpgroupQ2(2 * GEMM_VECTORS) };
    pub const Q2_0_NARROW: Self = Self { name: "warpgroup_q2_0_narrow", form: Form::WarpgroupQ2(GEMM_VECTORS / 2) };

    /// For expanded weights, the best first, each with the blocks that it needs for every multiprocessor.
    pub const PREFERRED: [(Self, f32); 7] = [
        (Self::WARPGROUP, 1.2),
        (Self::WARPGROUP_DEEP, 0.7),
        (Self::WARPGROUP_NARROW, 0.0),
        (Self::LARGE, 2.0),
        (Self::DEEP, 0.7),
        (Self::LEAN, 1.0),
        (Self::SMALL, 0.0),
    ];

    pub const ALL: [Self; 16] = [
        Self::BYTES,
        Self::NARROW,
        Self { name: "bytes_wide", form: Form::Bytes(MMQ_WIDE_VECTORS) },
        Self::HALVES,
        Self::EXPANDED,
        Self::DEEP,
        Self::LARGE,
        Self::LEAN,
        Self::expanded("expanded_tall", EXPANDED_TALL),
        Self::expanded("expanded_short", EXPANDED_SHORT),
        Self::SMALL,
        Self::WARPGROUP,
        Self::WARPGROUP_DEEP,
        Self::WARPGROUP_NARROW,
        Self::Q2_0,
        Self::Q2_0_NARROW,
    ];

    const fn expanded(name: &'static str, tile: ExpandedTile) -> Self {
        Self { name, form: Form::Expanded(tile) }
    }
}

impl fmt::Display for Tile {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.name)
    }
}

impl ExpandedTile {
    pub fn threads(self) -> usize {
        (self.rows / self.warp_rows * self.vectors / self.warp_vectors) as usize * 32
    }

    pub fn shared_bytes(self) -> usize {
        (self.stages * (self.rows + self.vectors)) as usize * (2 * self.columns as usize + LINE_PADDING)
    }
}

/// The weights that a row of a `gemm_tuning` table is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Operand {
    pub is_routed: bool,
    pub format: &'static str,
    pub rows: usize,
    pub columns: usize,
}

impl Operand {
    pub fn of(weights: &Weights, is_routed: bool) -> Self {
        let (rows, columns) = (weights.rows as usize, weights.columns as usize);
        Self { is_routed, format: weights.format().name(), rows, columns }
    }
}

impl Subject for Operand {
    type Choice = Tile;
    const MAGIC: &str = "STRATA_GEMM_TUNING_V1";
    const SETTING: &str = "gemm_tuning";
    const LIBRARY: &str = "the kernels' build";
    const ROW: &str = "dense|experts FORMAT N K TOKENS TILE";

    /// The name has no version, so that a new table replaces the stale one.
    fn file_name(target: Target) -> String {
        format!("{}-tiles.txt", target.arch)
    }

    fn parse([kind, name, rows, columns]: [&str; 4]) -> Result<Self> {
        ensure!(matches!(kind, "dense" | "experts"), Config, "a row reads `{}`", Self::ROW);
        let format = Format::ALL.iter().map(|format| format.name()).find(|known| known.eq_ignore_ascii_case(name));
        let format = format.ok_or_else(|| error!(Config, "{name} is not a format of weights"))?;
        Ok(Self { is_routed: kind == "experts", format, rows: parse_size(rows)?, columns: parse_size(columns)? })
    }

    fn show(self) -> String {
        let Self { is_routed, format, rows, columns } = self;
        format!("{} {format} {rows} {columns}", if is_routed { "experts" } else { "dense" })
    }

    fn parse_choice(text: &str) -> Option<Tile> {
        Tile::ALL.into_iter().find(|tile| tile.name == text)
    }
}
