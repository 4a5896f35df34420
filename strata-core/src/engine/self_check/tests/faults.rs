//! The self-check fails if any one kernel is wrong. `kernels/sim/kernel_faults.cpp` says how wrong.

use std::collections::BTreeSet;

use strata_sim::{FORMS, Knob, Simulator};

use super::*;

/// A fault in these makes worse drafts, and cannot change the text.
const ONLY_FOR_DRAFTS: [&str; 2] = ["coarsen", "shortlist"];

/// A card of a form, or of the default one. Only a `roomy` one has rocBLAS, and shared memory for the largest tiles.
fn card(form: Option<&str>, roomy: bool) -> (Simulator, Config) {
    let simulator = form.map_or_else(Simulator::default, Simulator::of_form);
    if roomy {
        simulator.set(Knob::SharedBytes, 227 << 10);
        simulator.install_rocblas();
    }
    // With nothing running beside the faulty kernel, no other's output can be taken for its own.
    let config =
        config(&simulator.settings(), &format!("micro_batches=false adapt_swaps=0 threads=1 hip_prompt_f16={roomy}"));
    (simulator, config)
}

/// Makes each kernel that the backend loads faulty in turn, and demands that one of the batches finds it out.
fn assert_every_fault_is_found(form: Option<&str>, batches: &[Batch]) {
    let check = |batch, config: &Config| check_batch(batch, &config.resolve().unwrap(), Extent::Full, &Log::default());
    let [mut loaded, mut launched, mut found] = [(); 3].map(|()| BTreeSet::new());
    for (roomy, batch) in [false, true].into_iter().flat_map(|roomy| batches.iter().map(move |batch| (roomy, batch))) {
        let (simulator, config) = card(form, roomy);
        let trace = simulator.trace_kernels(|| check(batch, &config).unwrap());
        for kernel in &trace.launched - &found {
            // A wrong index may make another kernel crash, which ends that card.
            let (simulator, config) = card(form, roomy);
            if let Err(error) = simulator.with_faulty_kernel(&kernel, || check(batch, &config)) {
                assert!(matches!(error.kind(), ErrorKind::Numeric | ErrorKind::Device), "{kernel}: {error}");
                println!("{kernel}: {error}");
                found.insert(kernel);
            }
        }
        loaded.extend(trace.loaded.into_iter().filter(|kernel| !ONLY_FOR_DRAFTS.contains(&kernel.as_str())));
        launched.extend(trace.launched);
        if found == loaded {
            break;
        }
    }
    assert!(launched == loaded, "on {form:?}, the self-check never launches {:?}", &loaded - &launched);
    assert!(found == loaded && !found.is_empty(), "on {form:?}, it misses a fault in {:?}", &loaded - &found);
}

#[test]
fn a_fault_in_any_one_kernel_is_found() {
    strata_sim::needs_simulator!();
    if std::env::var_os("TEST_EVERY_FAULT").is_some() {
        let batches = Batch::gather(builtin::operations());
        return FORMS.iter().for_each(|form| assert_every_fault_is_found(Some(form), &batches));
    }
    // A kernel's fault is found far sooner in a batch that has nothing else to run.
    let alone: Vec<_> = builtin::operations().into_iter().map(|operation| Batch(vec![operation])).collect();
    assert_every_fault_is_found(None, &alone);
}

#[test]
fn the_error_names_the_operation_and_the_path() {
    strata_sim::needs_simulator!();
    let (simulator, config) = card(None, false);
    let error = simulator.with_faulty_kernel("project_Q6_K", || self_check(&config, &Log::default())).unwrap_err();
    let message = error.to_string();
    assert!(message.starts_with("a projection (Q6_K") && message.contains("in decoding"), "{message}");
    assert_eq!(error.kind(), ErrorKind::Numeric);
}
