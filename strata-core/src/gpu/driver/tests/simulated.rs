//! What only the simulator can stage.

use std::time::Instant;

use strata_sim::{Knob, Simulator, needs_simulator};

use super::*;

fn bench_on(simulator: &Simulator) -> Result<Bench> {
    Bench::open(&testing::settings(&simulator.settings()))
}

/// A simulator, and a bench on it that waits for 200 ms.
fn impatient() -> (Simulator, Bench) {
    let simulator = Simulator::default();
    let bench = Bench::open(&Settings { gpu_timeout_ms: 200, ..testing::settings(&simulator.settings()) }).unwrap();
    (simulator, bench)
}

fn poll_until(is_done: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn an_event_orders_streams_and_its_absence_shows() {
    needs_simulator!();
    for ordered in [true, false] {
        let simulator = Simulator::default();
        let bench = bench_on(&simulator).unwrap();
        let side = Stream::new(&bench.gpu).unwrap();
        let event = Event::new(&bench.gpu).unwrap();
        let [a, b] = [bench.holding(&[1]).unwrap(), bench.holding(&[2]).unwrap()];
        simulator.set(Knob::DelayedStream, 1);
        simulator.set(Knob::DelayMicroseconds, if ordered { 50_000 } else { 2_000_000 });
        bench.add(&side, &b, &a, 10).unwrap();
        side.record(&event).unwrap();
        if ordered {
            bench.stream.wait(&event).unwrap();
        }
        assert_eq!(bench.read(&b).unwrap(), [if ordered { 11 } else { 2 }]);
    }
}

#[test]
fn mistakes_in_kernels_show() {
    needs_simulator!();
    let mistake = |which| bench_on(&Simulator::default())?.probe("probe_mistake", [1; 3], &[0; 8], 1, [which, 0]);
    assert!(failure(mistake(0)).contains("launch failure"), "a misaligned load");
    assert!(failure(mistake(1)).contains("launch failure"), "a divergent barrier");
    assert_eq!(mistake(2).unwrap(), [u32::MAX; 64], "shared memory starts poisoned");
    assert_ne!(mistake(3).unwrap(), [1; 64], "a missing barrier");
    assert!(failure(mistake(4)).contains("launch failure"), "a stray store");
}

#[test]
fn a_copy_that_is_not_awaited_has_not_landed() {
    needs_simulator!();
    let bench = bench_on(&Simulator::of_form("sm_89")).unwrap();
    let first_sum = |mistake| bench.probe("probe_byte_tiles", [1; 3], &[0; 256], 12, [mistake, 0]).unwrap()[0];
    assert_eq!(first_sum(0), 0);
    assert_ne!(first_sum(1), 0);
}

#[test]
fn fixed_and_dynamic_shared_memory_count_together() {
    needs_simulator!();
    let simulator = Simulator::default();
    simulator.set(Knob::SharedBytes, (50 << 10) + 128);
    let bench = bench_on(&simulator).unwrap();
    assert!(failure(bench.probe("probe_mistake", [1; 3], &[0; 8], 1, [3, 0])).contains("launch failure"));
}

#[test]
fn mistakes_in_captures_are_refused_and_leave_the_stream_usable() {
    needs_simulator!();
    let bench = bench_on(&Simulator::default()).unwrap();
    let event = Event::new(&bench.gpu).unwrap();
    let memory = bench.holding(&[0]).unwrap();
    assert!(failure(bench.stream.capture(|| bench.stream.synchronize())).contains("hipStreamQuery"));
    // So no test of the engine passes with a graph that forks.
    assert!(failure(bench.stream.capture(|| bench.stream.record(&event))).contains("hipEventRecord"));
    assert!(failure(bench.stream.capture(|| bench.stream.wait(&event))).contains("hipStreamWaitEvent"));
    assert!(failure(bench.stream.fill(memory.address(), 1, 5)).contains("not in one allocation"));
    assert_eq!(bench.read(&memory).unwrap(), [0]);
}

#[test]
fn any_call_may_fail_without_a_leak() {
    needs_simulator!();
    let simulator = Simulator::default();
    let work = || bench_on(&simulator)?.replayed_graph();
    work().unwrap();
    for call in 1..=simulator.get(Knob::Calls) {
        simulator.set(Knob::FailIn, call);
        assert!(failure(work()).contains(" failed: "), "call {call}");
        assert_eq!(simulator.get(Knob::Objects), 0, "call {call}");
    }
    work().unwrap();
}

#[test]
fn a_hung_gpu_holds_nobody_up_and_is_released_once_it_is_reset() {
    needs_simulator!();
    let (simulator, bench) = impatient();
    let memory = DeviceMemory::new(&bench.gpu, 4).unwrap();
    simulator.set(Knob::HangIn, 1);
    bench.add(&bench.stream, &memory, &memory, 1).unwrap();
    assert!(failure(bench.read(&memory)).contains("within 200 ms"));
    drop((memory, bench));
    poll_until(|| {
        simulator.set(Knob::Hanging, 0);
        simulator.get(Knob::Objects) == 0
    });
    bench_on(&simulator).unwrap().replayed_graph().unwrap();
}

/// Has the next copy or kernel run only after a wait for it has timed out.
fn time_out<T>(simulator: &Simulator, work: impl FnOnce() -> Result<T>) {
    simulator.set(Knob::DelayMicroseconds, 2_000_000);
    assert!(failure(work()).contains("within 200 ms"));
    simulator.set(Knob::DelayMicroseconds, 0);
}

#[test]
fn a_copy_that_times_out_leaves_the_callers_bytes_alone() {
    needs_simulator!();
    let (simulator, bench) = impatient();
    let memory = DeviceMemory::new(&bench.gpu, 4).unwrap();
    let mut bytes = [1; 4];
    time_out(&simulator, || bench.stream.upload(memory.address(), &bytes));
    bytes.fill(2);
    poll_until(|| bench.stream.is_idle().unwrap());
    time_out(&simulator, || bench.stream.download(&mut bytes, memory.address()));
    poll_until(|| bench.stream.is_idle().unwrap());
    assert_eq!(*std::hint::black_box(&bytes), [2; 4]);
    assert_eq!(bench.read(&memory).unwrap(), [0x0101_0101]);
}

#[test]
fn host_memory_outlives_a_copy_that_times_out() {
    needs_simulator!();
    /// Tells what it holds when it is freed.
    struct Witness(Vec<u8>, std::sync::mpsc::Sender<Vec<u8>>);
    impl Drop for Witness {
        fn drop(&mut self) {
            self.1.send(self.0.clone()).unwrap();
        }
    }

    let (simulator, bench) = impatient();
    let (tell, freed) = std::sync::mpsc::channel();
    let mut host = HostMemory::new(&bench.gpu, Witness(vec![0; 4], tell));
    let memory = DeviceMemory::new(&bench.gpu, 4).unwrap();
    time_out(&simulator, || {
        // SAFETY: the range is in a `HostMemory`, and nothing else uses it.
        unsafe { bench.stream.copy_to_host(host.0.as_mut_ptr(), memory.address(), 4) }?;
        bench.stream.synchronize()
    });
    drop((host, memory, bench));
    assert_eq!(freed.recv().unwrap(), [0xff; 4], "fresh VRAM is all ones");
    poll_until(|| simulator.get(Knob::Objects) == 0);
}

#[test]
fn a_process_that_was_stopped_does_not_take_the_gpu_for_hung() {
    needs_simulator!();
    let (_, bench) = impatient();
    let polls = std::cell::Cell::new(0);
    let is_done = || {
        if polls.replace(polls.get() + 1) == 0 {
            std::thread::sleep(Duration::from_millis(400));
        }
        Ok(polls.get() > 2)
    };
    bench.gpu.wait_until(is_done).unwrap();
}

#[test]
fn under_wddm_a_graph_starts_at_once_though_a_kernel_does_not_and_a_long_wait_is_a_fault() {
    needs_simulator!();
    let simulator = Simulator::under_wddm();
    let bench = bench_on(&simulator).unwrap();
    let mailboxes @ [out, input] = &[(); 2].map(|()| PinnedMemory::new(&bench.gpu, 32).unwrap());
    let graph = bench.stream.capture(|| bench.shake_hands(mailboxes, 5, 60_000)).unwrap();
    bench.stream.launch_graph(&graph).unwrap();
    poll_until(|| out.words()[0].load(Acquire) == 5);
    input.words()[0].store(5, Release);
    bench.stream.synchronize().unwrap();

    simulator.set(Knob::WatchdogMilliseconds, 50);
    bench.shake_hands(mailboxes, 6, 60_000).unwrap();
    std::thread::sleep(Duration::from_millis(50));
    assert_eq!(out.words()[0].load(Acquire), 5);
    assert!(failure(bench.stream.synchronize()).contains("the launch timed out"));
}

#[test]
#[cfg(unix)]
fn an_apu_is_reset_by_registered_memory_that_may_be_in_huge_pages() {
    needs_simulator!();
    let simulator = Simulator::default();
    simulator.set(Knob::Integrated, 1);
    let bench = bench_on(&simulator).unwrap();
    let register = |is_forbidden| {
        let mut pages = HostMemory::new(&bench.gpu, crate::os::Pages::<u8>::new(4 << 20)?);
        if is_forbidden {
            crate::os::forbid_huge_pages(&mut pages);
        }
        pages.fill(1);
        // SAFETY: the registration is dropped first.
        unsafe { Registration::new(&bench.gpu, pages.as_mut_ptr(), pages.len()) }.map(drop)
    };
    register(true).unwrap();
    assert_eq!(register(false).is_err(), std::path::Path::new("/sys/kernel/mm/transparent_hugepage").exists());
}

#[test]
fn the_wrong_gpu_is_refused_by_name() {
    needs_simulator!();
    let refusal = |knob, value| {
        let simulator = Simulator::default();
        simulator.set(knob, value);
        failure(bench_on(&simulator))
    };
    assert!(refusal(Knob::Arch, 0).contains("no AMD GPU: hipInit failed: no ROCm-capable device"));
    assert!(refusal(Knob::Arch, 0x90a).contains("gfx90a is not supported; Strata runs on sm_75 and later, gfx1030"));
    assert!(refusal(Knob::Arch, 0x1151).contains("no kernels for the Simulated GPU (gfx1151)"));
    assert!(refusal(Knob::WaveSize, 64).contains("waves of 32 lanes, and the GPU's have 64"));
    let second = Settings { gpu: vec![1], ..testing::settings(&Simulator::default().settings()) };
    assert_eq!(failure(open(&second)), "gpu is 1, but the AMD GPUs are 0 (Simulated GPU)");
}

#[test]
fn stale_or_damaged_kernels_are_refused() {
    needs_simulator!();
    let mut settings = testing::settings(&Simulator::default().settings());
    let gpu = open(&settings).unwrap();
    let root = tempfile::tempdir().unwrap();
    let built = settings.kernel_dir.replace(root.path().into()).unwrap().join(&gpu.device().arch);
    let copy = root.path().join(&gpu.device().arch);
    std::fs::create_dir(&copy).unwrap();
    for entry in built.read_dir().unwrap().flatten() {
        std::fs::copy(entry.path(), copy.join(entry.file_name())).unwrap();
    }
    assert!(Kernels::load(&gpu, &settings).unwrap().has_option("PREFILL_MMQ"));
    let refusal = |file, content: &str| {
        std::fs::write(copy.join(file), content).unwrap();
        failure(Kernels::load(&gpu, &settings))
    };
    let stamp = std::fs::read_to_string(copy.join("stamp.json")).unwrap();
    assert!(refusal("probes.so", "\x7fELF").contains("probes.so has 4 bytes"));
    assert!(refusal("stamp.json", &stamp.replace(env!("KERNEL_SOURCE_HASH"), "0")).contains("another version"));
    assert!(refusal("stamp.json", &stamp.replace("\"gfx1", "\"gfx2")).contains("these kernels are for gfx2"));
    assert!(refusal("stamp.json", "{").contains("damaged"));
}
