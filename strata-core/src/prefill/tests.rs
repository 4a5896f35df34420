//! The cache and the prefill on a model, without an engine.

use std::time::Duration;

use super::*;
use crate::backend::Backend;
use crate::config::Settings;
use crate::gpu::driver::testing::gpus;
use crate::model::Run;
use crate::model::tests::{FIXTURES, cpu, declare_within, fixture};

const CONTEXT: usize = 512;

pub struct Nowhere;

impl Archive for Nowhere {
    fn offer(&mut self, _: Export, _: &mut dyn Backend) -> Result<()> {
        Ok(())
    }
}

/// A model with two slots.
struct Rig {
    model: Model,
    chunking: Chunking,
    cache: Cache,
}

impl Rig {
    fn new(settings: &Settings) -> Self {
        Self::of(FIXTURES[0], settings)
    }

    fn of(name: &str, settings: &Settings) -> Self {
        let settings = Settings { parallel: 1, short_read: 0, expert_cache: Some(12), ..settings.clone() };
        let model = declare_within(&settings, CONTEXT, &fixture(name, "model.gguf"), None).unwrap();
        let mut model = model.load(&|_, _| Ok(())).unwrap();
        let chunking = Chunking::new(&settings, model.backend().max_rows());
        let mut cache = Cache::new(&settings, chunking, model.backend().footprint(), CONTEXT, true);
        cache.free_slots = vec![1, 0];
        Self { model, chunking, cache }
    }

    /// The prompt's last turn ends before its last token.
    fn begin(&mut self, tokens: &[u32]) -> Prefill {
        let last = tokens.len() - 1;
        let prompt = Prompt { scope: Scope::default(), tokens, reusable: last, turn_ends: &[last] };
        self.cache.begin(self.model.backend(), &mut Nowhere, prompt, &[]).unwrap().unwrap()
    }

    /// The logits after the prompt. With `between`, chunks pause after each layer for a call of it.
    fn read(&mut self, prefill: &mut Prefill, mut between: Option<&mut dyn FnMut(&mut Model)>) -> Vec<f32> {
        let last = prefill.conversation.tokens.len() - 1;
        while !prefill.is_done() {
            self.cache.take_due_checkpoint(self.model.backend(), prefill).unwrap();
            let time = between.as_ref().map(|_| Duration::ZERO);
            let batch = Batch { prefills: vec![&mut *prefill], chunking: self.chunking };
            if batch.pass(&mut self.model, last, None, time).unwrap().is_none() {
                between.as_mut().unwrap()(&mut self.model);
            }
        }
        self.model.backend().logits(0).unwrap().to_vec()
    }

    fn end(&mut self, prefill: Prefill) {
        self.cache.end(self.model.backend(), prefill.conversation).unwrap();
    }
}

#[test]
fn windows_between_the_layers_of_a_chunk_change_no_bit_of_either() {
    for settings in gpus().into_iter().chain([cpu()]) {
        let outcome = |pauses: bool| {
            let mut rig = Rig::new(&settings);
            rig.cache.most_checkpoints = 1;
            rig.cache.gap = CONTEXT;
            // The chunk begins with rows that its recurrent layers must replay.
            let tokens = Vec::from_iter(100..145);
            let mut opening = rig.begin(&tokens[..5]);
            rig.read(&mut opening, None);
            rig.end(opening);
            let mut prefill = rig.begin(&tokens);
            assert_eq!(prefill.cached, 5);

            let mut other = Vec::new();
            let mut windows = Vec::new();
            let mut window = |model: &mut Model| {
                other.push(200 + other.len() as u32);
                model
                    .forward(&[Run { slot: 1, tokens: &other, start: other.len() - 1, tentative: false }], 0..1)
                    .unwrap();
                windows.extend_from_slice(model.backend().logits(0).unwrap());
            };
            let logits = rig.read(&mut prefill, if pauses { Some(&mut window) } else { None });
            (1..rig.model.layers()).filter(|_| !pauses).for_each(|_| window(&mut rig.model));
            (logits, windows)
        };
        assert!(outcome(true) == outcome(false), "{:?}", settings.backend);
    }
}

#[test]
fn windows_latents_and_layer_embeddings_outlast_a_pause_and_a_resumed_prefix() {
    let names =
        ["gpt-oss-tiny", "qwen3next-tiny", "gemma4-tiny", "gemma4moe-tiny", "deepseek2-tiny", "glm47flash-tiny"];
    for (settings, name) in gpus().iter().chain([&cpu()]).flat_map(|settings| names.map(|name| (settings, name))) {
        let tokens = Vec::from_iter(10..50);
        let mut rig = Rig::of(name, settings);
        // So short a prompt takes the kernels that its resumed end does.
        let mut first = rig.begin(&tokens[20..]);
        let expected = rig.read(&mut first, None);
        rig.end(first);
        let mut again = rig.begin(&tokens[20..]);
        assert!((again.cached, rig.read(&mut again, None)) == (19, expected), "{name} on {:?}", settings.backend);

        let mut window = |model: &mut Model| {
            model.forward(&[Run { slot: 1, tokens: &[7], start: 0, tentative: false }], 0..1).unwrap();
        };
        let [whole, paused] = [None, Some(&mut window as &mut dyn FnMut(&mut Model))].map(|between| {
            let mut rig = Rig::of(name, settings);
            rig.cache.free_slots = vec![0];
            let mut prefill = rig.begin(&tokens);
            rig.read(&mut prefill, between)
        });
        assert!(whole == paused, "{name} on {:?}", settings.backend);
    }
}

#[test]
fn prompts_that_share_a_chunk_get_the_bits_and_the_state_that_each_gets_alone() {
    let names = [FIXTURES[0], "gpt-oss-tiny", "qwen3next-tiny", "gemma4-tiny", "deepseek2-tiny"];
    let prompts = [Vec::from_iter(10..45), Vec::from_iter(40..78)];
    for (settings, name) in gpus().iter().flat_map(|settings| names.map(|name| (settings, name))) {
        let outcome = |is_shared: bool| {
            let mut rig = Rig::of(name, settings);
            rig.cache.gap = CONTEXT;
            // The second goes on from a window, whose rows its recurrent layers must replay after each pause too.
            let mut opening = rig.begin(&prompts[1][..3]);
            rig.read(&mut opening, None);
            let mut second = Prefill::new(Conversation { tokens: prompts[1].clone(), ..opening.conversation }, vec![]);
            let mut first = rig.begin(&prompts[0]);
            let mut logits = Vec::new();
            if is_shared {
                let mut chunk = SharedChunk::new(rig.chunking);
                assert!(chunk.admit(&first) && chunk.admit(&second));
                while !first.is_done() {
                    let batch = Batch { prefills: vec![&mut first, &mut second], chunking: rig.chunking };
                    batch.pass(&mut rig.model, usize::MAX, None, Some(Duration::ZERO)).unwrap();
                }
                for last in [34, 69] {
                    rig.model.more_logits(last..last + 1).unwrap();
                    logits.push(rig.model.backend().logits(0).unwrap().to_vec());
                }
            } else {
                logits.extend([&mut first, &mut second].map(|prefill| rig.read(prefill, None)));
            }
            for Conversation { slot, mut tokens, held: start, .. } in [first.conversation, second.conversation] {
                tokens.push(7);
                rig.model.forward(&[Run { slot, tokens: &tokens, start, tentative: false }], 0..1).unwrap();
                logits.push(rig.model.backend().logits(0).unwrap().to_vec());
            }
            logits
        };
        assert!(outcome(true) == outcome(false), "{name}");
    }
}

#[test]
fn a_chunk_admits_only_prompts_of_its_kernels_that_fit_and_have_no_image() {
    let prompt = |tokens: Vec<u32>| Prefill::new(Conversation { tokens, ..Conversation::default() }, Vec::new());
    let admitted = |most_rows, lengths: &[usize]| {
        let mut chunk = SharedChunk::new(Chunking::new(&Settings::default(), most_rows));
        Vec::from_iter(lengths.iter().copied().filter(|&length| chunk.admit(&prompt(vec![1; length]))))
    };
    assert_eq!(admitted(8192, &[256, 10, 1100, 1024, 1000, 700]), [256, 1024, 700]);
    assert_eq!(admitted(512, &[256, 300, 200]), [256, 200]);
    assert_eq!(admitted(8192, &[4096]), [0; 0]);
    let with_image = prompt([vec![1; 100], vec![u32::MAX]].concat());
    assert!(!SharedChunk::new(Chunking::new(&Settings::default(), 8192)).admit(&with_image));
}

#[test]
fn no_download_comes_before_a_first_token() {
    for settings in gpus() {
        let mut rig = Rig::new(&settings);
        let tokens = Vec::from_iter(100..120);
        let mut first = rig.begin(&tokens);
        let expected = rig.read(&mut first, None);
        rig.end(first);
        let mut again = rig.begin(&tokens);
        assert_eq!((again.cached, rig.read(&mut again, None)), (19, expected));
        assert!(rig.cache.in_slots.len() == 1 && rig.cache.in_slots[0].1.needs_slot(), "the checkpoint left VRAM");
        rig.end(again);

        // With a slot to spare, a stranger's first token does not wait for the conversation that it displaces.
        rig.cache.in_slots[0].1.download(rig.model.backend()).unwrap();
        let mut stranger = rig.begin(&[7]);
        rig.read(&mut stranger, None);
        assert!(rig.cache.parked.list.is_empty());
        while rig.cache.tidy(rig.model.backend(), &mut Nowhere).unwrap() {}
        assert_eq!((rig.cache.parked.list.len(), rig.cache.free_slots.len()), (1, 1));
    }
}
