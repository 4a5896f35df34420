//! Tables that say which of rocBLAS's kernels is fastest for a product, in the original Strata's format.
//!
//! ```text
//! STRATA_ROCBLAS_TUNING_V1 gfx1030 5.6.0.8d1ae90e
//! f16o 10240 2560 10240 512 -1086327703   # N, K, ldy, tokens, and the solution or `default`
//! ```

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::Result;
use crate::error::{ensure, error};
use crate::gpu::driver::{Shape, Solution};

const MAGIC: &str = "STRATA_ROCBLAS_TUNING_V1";
/// FP16 in and out, with sums in FP32.
const ROW_TYPE: &str = "f16o";
const MOST_BYTES: u64 = 1 << 20;

/// What a table holds for: an architecture and one build of rocBLAS.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub arch: &'a str,
    pub version: &'a str,
}

impl Target<'_> {
    pub fn file_name(self) -> String {
        format!("{}-rocblas-{}.txt", self.arch, self.version.trim_end_matches('.'))
    }

    pub fn header(self) -> String {
        format!("{MAGIC} {} {}", self.arch, self.version)
    }
}

pub fn row(Shape { rows, columns, stride }: Shape, tokens: usize, solution: Option<Solution>) -> String {
    let solution = solution.map_or("default".into(), |solution| solution.to_string());
    format!("{ROW_TYPE} {rows} {columns} {stride} {tokens} {solution}")
}

/// For each shape, the solution at each measured number of tokens. `None` is rocBLAS's own choice.
#[derive(Debug, Default)]
pub struct Table(BTreeMap<Shape, BTreeMap<usize, Option<Solution>>>);

impl Table {
    /// Reads a file, or the target's file in a folder.
    pub fn read(path: &Path, target: Target) -> Result<Self> {
        let path = if path.is_dir() { path.join(target.file_name()) } else { path.to_owned() };
        let read = || {
            let mut bytes = Vec::new();
            File::open(&path)
                .and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes))
                .map_err(|cause| error!(Config, "{cause}"))?;
            ensure!(bytes.len() as u64 <= MOST_BYTES, Config, "a tuning table has at most {MOST_BYTES} bytes");
            Self::parse(&String::from_utf8_lossy(&bytes), target)
        };
        read().map_err(|error| error.about(path.display()))
    }

    /// One bad line refuses the whole table.
    pub fn parse(text: &str, target: Target) -> Result<Self> {
        let content = text.trim_start_matches('\u{feff}').lines().map(|line| line.split('#').next().unwrap_or(line));
        let fields = content.map(|line| line.split_whitespace().collect::<Vec<_>>());
        let mut lines = (1..).zip(fields).filter(|(_, fields)| !fields.is_empty());

        let header = lines.next().map(|(_, fields)| fields).unwrap_or_default();
        let [MAGIC, arch, version] = header[..] else {
            return Err(error!(Config, "a tuning table starts with `{MAGIC} ARCHITECTURE VERSION`"));
        };
        ensure!(arch == target.arch, Config, "it is for {arch}, and the GPU is {}", target.arch);
        ensure!(version == target.version, Config, "it is for rocBLAS {version}, and {} is loaded", target.version);

        let mut table = Self::default();
        for (number, fields) in lines {
            table.add(&fields).map_err(|error| error.about(format_args!("line {number}")))?;
        }
        Ok(table)
    }

    fn add(&mut self, fields: &[&str]) -> Result<()> {
        let [ROW_TYPE, rows, columns, stride, tokens, solution] = *fields else {
            return Err(error!(Config, "a row reads `{ROW_TYPE} N K LDY TOKENS SOLUTION`"));
        };
        let size = |text: &str| {
            let size = text.parse::<i32>().ok().filter(|&size| size > 0);
            size.map(|size| size as usize).ok_or_else(|| error!(Config, "{text} is not a positive size"))
        };
        let shape = Shape { rows: size(rows)?, columns: size(columns)?, stride: size(stride)? };
        ensure!(shape.stride >= shape.rows, Config, "ldy is less than N");
        let index = (solution != "default").then(|| solution.parse()).transpose();
        let index = index.map_err(|_| error!(Config, "{solution} is neither a solution's index nor `default`"))?;
        let earlier = self.0.entry(shape).or_default().insert(size(tokens)?, index);
        ensure!(earlier.is_none(), Config, "an earlier row has the same sizes");
        Ok(())
    }

    /// The solution of this shape's row with the nearest number of tokens, or the smaller of two as near.
    pub fn choose(&self, shape: Shape, tokens: usize) -> Option<Solution> {
        *self.0.get(&shape)?.iter().min_by_key(|(bucket, _)| bucket.abs_diff(tokens))?.1
    }
}
