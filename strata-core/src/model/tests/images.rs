//! Chats with images against the oracle, from the image files on. `fixtures/make_images.py` has recorded it.

use super::gpu::CHUNK_TOLERANCE;
use super::*;
use crate::images::{Image, Placement};
use crate::{Config, Engine, Event, Input, Message, Request, Role};

const WITH_ENCODER: [&str; 2] = [FIXTURES[0], FIXTURES[2]];
const CHAT: [&str; 3] = ["wide.png", "small.gif", "turned.webp"];

fn images() -> [Image; 3] {
    CHAT.map(|name| Image::open(&fixture("images", name)).unwrap())
}

fn open_with_encoder(settings: &Settings, name: &str) -> Model {
    let mmproj = Some(fixture(name, "mmproj.gguf"));
    let settings = &Settings { mmproj, image_min_tokens: 4, image_max_tokens: 36, ..settings.clone() };
    let path = fixture(name, "model.gguf");
    let encoder = Encoder::open(settings, &Gguf::open(&path).unwrap()).unwrap();
    declare_within(settings, PAGE, &path, None).unwrap().with_encoder(encoder, settings).load(&|_, _| Ok(())).unwrap()
}

/// Gives the first slot the chat's images, one for each run of pads, and marks their tokens.
fn show(model: &mut Model, mut tokens: Vec<u32>) -> Vec<u32> {
    let Encoder { pad, sizing, .. } = *model.vision.as_ref().unwrap().encoder;
    let mut shown = Vec::new();
    for (number, image) in (1..).zip(images()) {
        let header = image.header().unwrap();
        let start = tokens.iter().position(|&token| token == pad).unwrap();
        let placement = Placement { image, message: 0, start, grid: sizing.grid(header.width, header.height) };
        assert_eq!(tokens[start..].iter().take_while(|&&token| token == pad).count(), placement.grid.tokens());
        shown.push_mut(PromptImage { id: [number; 32], placement, pixels: None }).mark(&mut tokens);
    }
    model.replace_images(0, shown);
    tokens
}

#[test]
fn logits_after_images_match_the_oracle_however_the_tokens_are_cut() {
    on_every_backend(&WITH_ENCODER, |settings, name| {
        let what = (name, settings.backend);
        let mut model = open_with_encoder(settings, name);
        let ids = std::fs::read_to_string(fixture(name, "image_tokens.txt")).unwrap();
        let tokens = show(&mut model, ids.lines().map(|id| id.parse().unwrap()).collect());
        // A GPU encodes in FP16, as it reads a chunk.
        let tolerance = if settings.backend == BackendChoice::Cpu { tolerance(settings) } else { CHUNK_TOLERANCE };
        let expected_logits = expected(name, "image_logits.f32");
        let in_windows = read(&mut model, 0, &tokens, 0, 7);
        assert_close(&in_windows, &expected_logits, tolerance, what);
        assert_close(&read(&mut model, 0, &tokens, 0, MAX_WINDOW), &in_windows, 0.0, what);
        assert_close(&read(&mut model, 0, &tokens, 0, tokens.len()), &expected_logits, tolerance, what);
        assert_close(&read_drafts(&mut model, &tokens, 9), &expected(name, "image_mtp_logits.f32"), tolerance, what);
        assert_eq!(model.images_encoded(), 3);
    });
}

#[test]
fn an_engine_answers_a_chat_with_images_as_the_model_reads_it() {
    let name = FIXTURES[0];
    let mut config = Config::new();
    for (key, file) in [("model", "model.gguf"), ("mmproj", "mmproj.gguf")] {
        config.set(key, fixture(name, file).to_str().unwrap()).unwrap();
    }
    for (key, value) in [("backend", "cpu"), ("threads", "1"), ("image_min_tokens", "4"), ("image_max_tokens", "36")] {
        config.set(key, value).unwrap();
    }
    let engine = Engine::open(&config).unwrap();
    let [first, others @ ..] = images();
    let messages = vec![
        Message::new(Role::User, "Look.").after_images([first]),
        Message::new(Role::Assistant, "Yes."),
        Message::new(Role::User, "And?").after_images(others),
    ];
    let request = Request::new(Input::Chat(messages.into()));
    let request = Request { max_tokens: Some(6), ignore_eos: true, logprobs: Some(0), ..request };
    let mut answer = Vec::new();
    let note = |event: &Event| -> Result<()> {
        answer.extend(if let Event::Token(token) = event { Some((token.id, token.logprob)) } else { None });
        Ok(())
    };
    engine.submit(&request).unwrap().read_all(note).unwrap();

    let mut model = open_with_encoder(&cpu(), name);
    let prompt = show(&mut model, engine.render(&request).unwrap().tokens);
    let tokens = Vec::from_iter(prompt.iter().copied().chain(answer.iter().map(|&(id, _)| id)));
    let logits = read(&mut model, 0, &tokens, 0, MAX_WINDOW);
    assert_eq!(answer.len(), 6);
    for (row, (id, logprob)) in logits.chunks(model.vocabulary()).skip(prompt.len() - 1).zip(answer) {
        let expected = row[id as usize] - row.iter().map(|logit| logit.exp()).sum::<f32>().ln();
        assert_close(&[logprob], &[expected], 1e-4, id);
    }
}
