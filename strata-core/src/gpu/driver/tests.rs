//! The drivers and the kernel dialect on every GPU under test.

mod simulated;

use std::sync::atomic::Ordering::{Acquire, Release};

use half::f16;

use super::*;

#[repr(C)]
#[derive(Clone, Copy, bytemuck::NoUninit)]
struct ProbeArgs {
    out: Address,
    input: Address,
    value: u32,
    count: u32,
}

/// A GPU with a stream and the kernels of `kernels/tests/probes.cu`.
struct Bench {
    stream: Stream,
    kernels: Kernels,
    gpu: Gpu,
}

impl Bench {
    fn open(settings: &Settings) -> Result<Self> {
        let gpu = open(settings)?;
        Ok(Self { kernels: Kernels::load(&gpu, settings)?, stream: Stream::new(&gpu)?, gpu })
    }

    fn all() -> impl Iterator<Item = Self> {
        testing::gpus().into_iter().map(|settings| Self::open(&settings).unwrap())
    }

    fn every_form() -> impl Iterator<Item = Self> {
        testing::gpus_in_every_form().into_iter().map(|settings| Self::open(&settings).unwrap())
    }

    fn holding(&self, words: &[u32]) -> Result<DeviceMemory> {
        let memory = DeviceMemory::new(&self.gpu, size_of_val(words))?;
        self.stream.upload(memory.address(), bytemuck::cast_slice(words)).map(|()| memory)
    }

    fn read(&self, memory: &DeviceMemory) -> Result<Vec<u32>> {
        let mut words = vec![0; memory.len() / 4];
        self.stream.download(bytemuck::cast_slice_mut(&mut words), memory.address()).map(|()| words)
    }

    fn launch(&self, stream: &Stream, name: &str, grid: [u32; 3], threads: u32, arguments: ProbeArgs) -> Result<()> {
        let launch = Launch { grid, threads, shared_bytes: 50 << 10, starts_early: false };
        // SAFETY: every probe takes this struct, and each test sizes its buffers for its grid.
        unsafe { stream.launch(self.kernels.function(name)?, launch, bytemuck::bytes_of(&arguments)) }
    }

    /// Queues `out = input + value`.
    fn add(&self, stream: &Stream, out: &DeviceMemory, input: &DeviceMemory, value: u32) -> Result<()> {
        let arguments = ProbeArgs { out: out.address(), input: input.address(), value, count: out.len() as u32 / 4 };
        self.launch(stream, "probe_add", [arguments.count.div_ceil(64), 1, 1], 64, arguments)
    }

    /// Queues a kernel that posts `value` in `out`, and then waits up to so many milliseconds for it in `input`.
    fn shake_hands(&self, [out, input]: &[PinnedMemory; 2], value: u32, milliseconds: u32) -> Result<()> {
        let arguments = ProbeArgs { out: out.address(), input: input.address(), value, count: milliseconds };
        self.launch(&self.stream, "probe_handshake", [1; 3], 64, arguments)
    }

    /// Runs a probe that writes `results` words for each thread.
    fn probe(&self, name: &str, grid: [u32; 3], input: &[u32], results: u32, scalars: [u32; 2]) -> Result<Vec<u32>> {
        let [value, count] = scalars;
        let threads = 64;
        let out = self.holding(&vec![0; (grid.iter().product::<u32>() * threads * results) as usize])?;
        let input = self.holding(input)?;
        let arguments = ProbeArgs { out: out.address(), input: input.address(), value, count };
        self.launch(&self.stream, name, grid, threads, arguments)?;
        self.read(&out)
    }

    /// Runs a graph of `a = c + 1` and `c = a + 100` twice, and then `b = a + 10` on another stream.
    fn replayed_graph(&self) -> Result<[u32; 3]> {
        let side = Stream::new(&self.gpu)?;
        let event = Event::new(&self.gpu)?;
        let [a, b, c] = [self.holding(&[0])?, self.holding(&[0])?, self.holding(&[0])?];
        let graph = self.stream.capture(|| {
            self.add(&self.stream, &a, &c, 1)?;
            self.add(&self.stream, &c, &a, 100)
        })?;
        assert_eq!(self.read(&a)?, [0], "a capture runs nothing");
        self.stream.launch_graph(&graph)?;
        self.stream.launch_graph(&graph)?;
        self.stream.record(&event)?;
        side.wait(&event)?;
        self.add(&side, &b, &a, 10)?;
        side.record(&event)?;
        self.stream.wait(&event)?;
        Ok([self.read(&a)?[0], self.read(&b)?[0], self.read(&c)?[0]])
    }
}

fn noise(count: usize) -> Vec<u32> {
    (1..=count as u32).map(|index| index.wrapping_mul(0x9e37_79b9).rotate_left(13).wrapping_mul(0x85eb_ca6b)).collect()
}

fn failure<T>(result: Result<T>) -> String {
    result.err().expect("this should fail").to_string()
}

#[test]
fn arithmetic_has_the_hosts_bits() {
    let mut input = noise(4 * 64 * 12);
    for words in input.as_chunks_mut::<4>().0 {
        // Every eighth x is a tie for rounding, and some of the y are subnormal.
        let x = if words[2] % 8 == 0 { (words[2] >> 28) as f32 - 7.5 } else { words[2] as i32 as f32 / 3e8 };
        let y = if words[3] % 16 == 0 { f32::from_bits(words[3] >> 10) } else { words[3] as f32 / 1e8 };
        [words[2], words[3]] = [x.to_bits(), y.to_bits()];
    }
    for bench in Bench::every_form() {
        let out = bench.probe("probe_arithmetic", [2, 3, 2], &input, 12, [0, 0]).unwrap();
        for (&[a, b, x_bits, y_bits], out) in input.as_chunks().0.iter().zip(out.chunks(12)) {
            let x = f32::from_bits(x_bits);
            let y = f32::from_bits(y_bits);
            let bytes = [a, b].map(u32::to_le_bytes);
            let dot: i32 = (0..4).map(|at| i32::from(bytes[0][at] as i8) * i32::from(bytes[1][at] as i8)).sum();
            let permuted = [0, 4, 8, 12].map(|shift| bytes.as_flattened()[(x_bits >> shift & 7) as usize]);
            let half = f16::from_f32(x).to_bits().into();
            assert_eq!(out[..4], [(dot + 7) as u32, u32::from_le_bytes(permuted), a.count_ones(), half]);
            let widened = f16::from_bits(a as u16 & 0xbfff).to_f32();
            let exact = [widened, x.mul_add(y, x), x * y + x, x / y, y.sqrt(), x.round_ties_even()];
            assert_eq!(out[4..10], exact.map(f32::to_bits), "x = {x}, y = {y}");
            assert!((f32::from_bits(out[10]) / x.exp() - 1.0).abs() < 1e-5);
            assert!(y.is_subnormal() || (f32::from_bits(out[11]) - y.ln()).abs() < 1e-5);
        }
    }
}

/// The dot products of 16 rows with the 16 vectors that follow them, over a range of each.
fn tile_matmul(lines: &[i32], columns: std::ops::Range<usize>) -> Vec<i32> {
    let line = |index: usize| &lines[index * lines.len() / 32..][columns.clone()];
    (0..256).map(|at| line(at / 16).iter().zip(line(16 + at % 16)).map(|(a, b)| a * b).sum()).collect()
}

#[test]
fn tiles_of_bytes_multiply_in_every_form() {
    let input = noise(256);
    let lines: Vec<i32> = bytemuck::cast_slice::<_, i8>(&input).iter().map(|&byte| byte.into()).collect();
    let twice = tile_matmul(&lines, 0..32).iter().map(|sum| 2 * sum).collect();
    let expected = [twice, tile_matmul(&lines, 0..16), tile_matmul(&lines, 16..32)].concat();
    for (form, bench) in Bench::every_form().enumerate() {
        let out = bench.probe("probe_byte_tiles", [1; 3], &input, 12, [0, 0]).unwrap();
        assert_eq!(bytemuck::cast_slice::<_, i32>(&out), expected, "form {form}");
    }
}

#[test]
fn tiles_of_halves_multiply_in_every_form() {
    // Sums of small whole numbers are exact in any order.
    let lines: Vec<i32> = noise(512).iter().map(|&bits| bits as i32 >> 24).collect();
    let half = |value: i32| u32::from(f16::from_f32(value as f32).to_bits());
    let input: Vec<u32> = lines.chunks(2).map(|pair| half(pair[0]) | half(pair[1]) << 16).collect();
    let product = tile_matmul(&lines, 0..16);
    let sums = product.iter().map(|sum| 2 * sum).chain(product.iter().map(|sum| sum + 1));
    let expected: Vec<f32> = sums.map(|sum| sum as f32).collect();
    for settings in testing::gpus_in_every_form() {
        let bench = Bench::open(&settings).unwrap();
        let out = bench.probe("probe_half_tiles", [1; 3], &input, 9, [0, 0]).unwrap();
        assert_eq!(bytemuck::cast_slice::<_, f32>(&out[..512]), expected, "{:?}", settings.kernel_dir);
        assert_eq!(out[512] == 1, bench.kernels.has_option("WMMA") && settings.hip_wmma != Some(false));
    }
}

#[test]
fn lanes_cooperate_after_others_have_left() {
    let input = noise(64 * 3);
    let staying = 40;
    for bench in Bench::all() {
        let out = bench.probe("probe_neighbours", [3, 1, 1], &input, 4, [0, staying as u32]).unwrap();
        for (input, out) in input.chunks(64).zip(out.chunks(64 * 4)) {
            let total = input[..staying].iter().fold(0u32, |total, &word| total.wrapping_add(word));
            for thread in 0..staying {
                let warp = input[..staying].chunks(32).nth(thread / 32).unwrap();
                let odd = warp.iter().enumerate().map(|(lane, word)| (word & 1) << lane).sum();
                let expected = [input[thread ^ 1].wrapping_add(warp[0]), odd, input[staying - 1 - thread], total];
                assert_eq!(out[thread * 4..][..4], expected, "thread {thread}");
            }
        }
    }
}

#[test]
fn a_running_kernel_and_the_host_wait_for_each_other() {
    for bench in Bench::all() {
        let mailboxes @ [out, input] = &[(); 2].map(|()| PinnedMemory::new(&bench.gpu, 32).unwrap());
        bench.shake_hands(mailboxes, 5, 60_000).unwrap();
        bench.gpu.wait_until(|| Ok(out.words()[0].load(Acquire) == 5)).unwrap();
        assert!(!bench.stream.is_idle().unwrap());
        input.words()[7].store(41, Release);
        input.words()[0].store(5, Release);
        bench.stream.synchronize().unwrap();
        assert_eq!(out.words()[7].load(Acquire), 42);

        // Nobody answers this one, so its own clock must end it.
        let [start, end] = [(); 2].map(|()| Event::timed(&bench.gpu).unwrap());
        bench.stream.record(&start).unwrap();
        bench.shake_hands(mailboxes, 6, 20).unwrap();
        bench.stream.record(&end).unwrap();
        end.synchronize().unwrap();
        assert!(end.since(&start).unwrap() > Duration::from_millis(15));
    }
}

#[test]
fn copies_and_kernels_reach_registered_memory() {
    for bench in Bench::all() {
        let mut host = noise(1 << 20);
        let first = host[0];
        let start = host.as_mut_ptr().cast::<u8>();
        let a = bench.holding(&[0; 3]).unwrap();
        // SAFETY: `host` outlives the registration and is left alone until the stream is idle.
        unsafe {
            let registration = Registration::new(&bench.gpu, start, 4 << 20).unwrap();
            let arguments = ProbeArgs { out: a.address(), input: registration.address(), value: 1, count: 1 };
            bench.launch(&bench.stream, "probe_add", [1; 3], 32, arguments).unwrap();
            bench.stream.copy_to_device(a.address() + 4, start, 4).unwrap();
            bench.stream.fill(a.address() + 8, 3, 2).unwrap();
            bench.stream.copy_to_host(start.add(4), a.address(), 12).unwrap();
            bench.stream.synchronize().unwrap();
        }
        assert_eq!(host[1..4], [first + 1, first, 0x0303]);
    }
}

#[test]
fn copies_of_any_length_come_back_and_stay_within_vram() {
    for bench in Bench::all() {
        for words in [0, 1, 1 << 17, (3 << 17) + 1] {
            assert!(bench.read(&bench.holding(&noise(words)).unwrap()).unwrap() == noise(words), "{words} words");
        }
        let pinned = PinnedMemory::new(&bench.gpu, 4).unwrap();
        let freed = bench.holding(&[0]).unwrap().address();
        for address in [pinned.address(), freed] {
            assert!(failure(bench.stream.upload(address, &[1])).contains("not in one allocation"));
            assert!(failure(bench.stream.download(&mut [0], address)).contains("not in one allocation"));
        }
    }
}

#[test]
fn a_graph_runs_again_and_another_stream_follows_it() {
    for bench in Bench::all() {
        assert_eq!(bench.replayed_graph().unwrap(), [102, 112, 202]);
    }
}

#[test]
fn too_large_an_allocation_is_out_of_memory() {
    for bench in Bench::all() {
        assert!(bench.gpu.free_bytes().unwrap() <= bench.gpu.device().total_bytes);
        let error = DeviceMemory::new(&bench.gpu, bench.gpu.device().total_bytes * 4).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
        assert!(bench.kernels.find("no_such_kernel").unwrap().is_none());
    }
}

#[test]
fn a_card_without_its_own_kernels_takes_the_latest_ptx_that_it_can() {
    let root = tempfile::tempdir().unwrap();
    for arch in ["sm_89", "compute_80", "compute_120"] {
        std::fs::create_dir(root.path().join(arch)).unwrap();
        std::fs::write(root.path().join(arch).join("stamp.json"), "").unwrap();
    }
    let chosen = ["sm_75", "sm_89", "sm_90", "sm_121", "gfx1201"]
        .map(|arch| Stamp::choose_arch(root.path(), arch).unwrap_or(arch.into()));
    assert_eq!(chosen, ["sm_75", "sm_89", "compute_80", "compute_120", "gfx1201"]);
}
