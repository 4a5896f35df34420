//! How fast the pool computes the experts that a GPU misses, beside how fast it can merely read them.

use std::hint::black_box;
use std::time::{Duration, Instant};

use super::Compute;
use super::experts::Networks;
use super::lanes::Lookup;
use super::lanes::Simd;
use super::matmul::{AHEAD, Packed};
use crate::experts::Route;
use crate::os::Pages;
use crate::pool::{CACHE_LINE, Pool, prefetch};
use crate::quant::Format::{self, *};
use crate::quant::arithmetic::Activation;
use crate::quant::{TILE, pack, packed_bytes, random_blocks, random_values};

/// The shapes of Qwen3.8-Flash-Next's gate, up and down, as rows and columns.
const SHAPES: [(usize, usize); 3] = [(640, 2560), (640, 2560), (2560, 640)];
/// The formats of gate and up, and of down, that its published packs pair, and the 4-bit floats.
const PACKS: [(Format, Format); 13] = [
    (Q2_0, Q2_0),
    (IQ1_S, IQ4_NL),
    (IQ1_M, Q2_0),
    (IQ2_XXS, Q2_0),
    (IQ2_XS, Q2_0),
    (IQ2_S, Q2_0),
    (IQ3_XXS, IQ4_NL),
    (IQ3_S, IQ4_NL),
    (IQ4_XS, IQ4_NL),
    (Q4_K, Q5_1),
    (Q5_K, Q8_0),
    (MXFP4, MXFP4),
    (NVFP4, NVFP4),
];
/// The missed experts of a layer, and the rows of each.
const JOBS: [(usize, usize); 6] = [(1, 1), (3, 1), (12, 1), (12, 2), (12, 4), (4, 16)];
/// Far more than any cache holds.
const ARENA_BYTES: usize = 1 << 30;

/// The median seconds of a job.
fn time(mut job: impl FnMut()) -> f64 {
    let began = Instant::now();
    let mut times = Vec::new();
    while began.elapsed() < Duration::from_millis(20) || times.len() < 7 {
        let start = Instant::now();
        job();
        times.push(start.elapsed());
    }
    times.sort();
    times[times.len() / 2].as_secs_f64()
}

/// In bytes a second.
fn read_rate(pool: &mut Pool, arena: &[u8]) -> f64 {
    let job_bytes = 32 << 20;
    let task_bytes = 64 << 10;
    let mut jobs = arena.chunks_exact(job_bytes).cycle();
    let seconds = time(|| {
        let job = jobs.next().unwrap();
        pool.for_each(job_bytes / task_bytes, |task, _| {
            black_box(job[task * task_bytes..][..task_bytes].chunks_exact(CACHE_LINE).fold(0, |sum, line| {
                prefetch(line.as_ptr().wrapping_add(AHEAD));
                sum ^ line[0]
            }));
        });
    });
    job_bytes as f64 / seconds
}

/// A packed matrix that repeats one random tile.
fn matrix(format: Format, (rows, columns): (usize, usize)) -> Vec<u8> {
    let mut tile = vec![0; packed_bytes(format, TILE, columns)];
    pack(format, &random_blocks(format, TILE * columns, 1), columns, &mut tile);
    tile.repeat(rows / TILE)
}

#[test]
#[ignore = "a benchmark: see docs/cpu.md"]
fn expert_bandwidth() {
    let mut arena = Pages::<u8>::new(ARENA_BYTES).unwrap();
    let columns = SHAPES[0].1;
    let mut compute = Compute::new(&crate::config::Settings::default()).unwrap();
    let x = random_values(16 * columns, 2);
    let mut out = vec![0.0; 64 * columns];
    let mut experts_used = 0;
    println!("{compute}; gathers are the faster here: {}", Lookup::Fastest.gathers());
    println!("GB/s of reading, and of experts x rows with its share of that; then the microseconds of 1x1");
    println!(
        "{:42}{:>5}{}",
        "",
        "read",
        JOBS.map(|(experts, rows)| format!("{:>11}", format!("{experts}x{rows}"))).concat()
    );
    for (gate, down) in PACKS {
        let formats = [gate, gate, down];
        let parts = [0, 1, 2].map(|n| matrix(formats[n], SHAPES[n]));
        let blob = parts.concat();
        compute.pool.for_each_chunk(&mut arena, blob.len(), |_, place| place.copy_from_slice(&blob[..place.len()]));
        let weights = |expert: usize| {
            // A prime stride scatters the experts of a job, as routing does.
            let blob = &arena[expert * 7919 % (ARENA_BYTES / blob.len()) * blob.len()..];
            [0, 1, 2].map(|n| Packed::new(formats[n], SHAPES[n].0, SHAPES[n].1, &blob[n * parts[0].len()..]))
        };
        let read = read_rate(&mut compute.pool, &arena);
        for simd in Simd::available().filter(|simd| !matches!(simd, Simd::Portable(_))) {
            compute.simd = simd;
            print!("{:42}{:5.1}", format!("{gate:?} + {down:?}, {simd}"), read / 1e9);
            let seconds = JOBS.map(|(experts, rows)| {
                let mut routes = vec![Route::default(); experts * rows];
                let seconds = time(|| {
                    for (output, route) in routes.iter_mut().enumerate() {
                        *route = Route { expert: experts_used + output / rows, input: output % rows, output };
                    }
                    experts_used += experts;
                    compute
                        .experts(&mut out, &x, &routes, Activation::Silu, &Networks::unbiased(&weights), &mut || ())
                        .unwrap();
                });
                let rate = (experts * blob.len()) as f64 / seconds;
                print!("{:6.1}{:4.0}%", rate / 1e9, 100.0 * rate / read);
                seconds
            });
            println!("{:6.0}", seconds[0] * 1e6);
        }
    }
}
