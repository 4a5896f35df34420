//! The server's models: which are loaded, and who is using them.
//!
//! A request holds a [`Lease`] until its response is sent, and a model is unloaded only while nobody holds one.
//! One model is loaded or unloaded at a time, in the order in which requests asked.

use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use serde_json::Value;
use strata_core::{Config, Engine, ErrorKind, Log, ModelInfo, Result};
use tokio::sync::Notify;

use super::failure::Failure;
use super::{Stopping, internal, on_own_thread, status};
use crate::{Context, console};

const IDLE_CHECK: Duration = Duration::from_millis(500);

/// A model that clients can name.
pub struct Model {
    pub name: String,
    /// What it can do, and what a request gets where it is silent.
    pub capabilities: Value,
    pub defaults: Value,
    config: Config,
    state: Mutex<State>,
}

struct State {
    engine: Option<Engine>,
    /// That of its last engine, or else what its settings ask for.
    context: usize,
    leases: usize,
    last_used: Instant,
    /// It is about to be unloaded, so new requests wait for their turn to load it again.
    is_draining: bool,
}

impl Model {
    pub fn new(info: &ModelInfo, config: Config, engine: Option<Engine>) -> Self {
        let context = engine.as_ref().map_or(info.context, |engine| engine.plan().context);
        let state = State { engine, context, leases: 0, last_used: Instant::now(), is_draining: false };
        let name = info.name.clone();
        Self {
            name,
            capabilities: status::capabilities(info),
            defaults: status::defaults(info),
            config,
            state: state.into(),
        }
    }

    /// Looks at the engine, if the model is loaded.
    pub fn inspect<T>(&self, look: impl FnOnce(&Engine) -> T) -> Option<T> {
        self.state().engine.as_ref().map(look)
    }

    pub fn is_loaded(&self) -> bool {
        self.state().engine.is_some()
    }

    pub fn context(&self) -> usize {
        self.state().context
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Keeps a model loaded. It must outlast all that is made from its engine, so that unloading frees the memory.
pub struct Lease {
    pub engine: Engine,
    _release: Release,
}

struct Release {
    models: Arc<Models>,
    index: usize,
}

impl Drop for Release {
    fn drop(&mut self) {
        let mut state = self.models.list[self.index].state();
        state.leases -= 1;
        state.last_used = Instant::now();
        self.models.released.notify_waiters();
    }
}

pub struct Models {
    /// The first answers requests that name none.
    pub list: Vec<Model>,
    most_loaded: usize,
    /// Held while a model is loaded or unloaded.
    switching: Arc<tokio::sync::Mutex<()>>,
    loaded: Notify,
    released: Notify,
    log: Log,
    stopping: Stopping,
}

impl Models {
    pub fn new(list: Vec<Model>, most_loaded: usize, log: Log, stopping: Stopping) -> Arc<Self> {
        let switching = Arc::default();
        Arc::new(Self { list, most_loaded, switching, loaded: Notify::new(), released: Notify::new(), log, stopping })
    }

    pub fn has_several(&self) -> bool {
        self.list.len() > 1
    }

    /// A name is only ever compared with the list. A lone model answers to any.
    pub fn find(&self, name: Option<&str>) -> Result<usize, Failure> {
        let Some(name) = name.filter(|_| self.has_several()) else { return Ok(0) };
        self.list.iter().position(|model| model.name == name).ok_or_else(|| {
            let known = Vec::from_iter(self.list.iter().map(|model| model.name.as_str())).join(", ");
            Failure::new(
                StatusCode::NOT_FOUND,
                format!("the model `{name:.100}` does not exist; this server has {known}"),
            )
        })
    }

    /// Waits until the model is loaded. All who wait for it share one load.
    pub async fn lease(self: &Arc<Self>, index: usize) -> Result<Lease, Failure> {
        let mut turn = pin!(self.switching.clone().lock_owned());
        let turn = loop {
            let loaded = self.loaded.notified();
            if let Some(lease) = self.try_lease(index) {
                return Ok(lease);
            }
            tokio::select! {
                biased;
                () = loaded => {}
                turn = &mut turn => break turn,
            }
        };
        // A task of its own, as a client that leaves must not end a switch halfway.
        let models = self.clone();
        let switch = tokio::spawn(async move {
            let _turn = turn;
            models.load(index).await
        });
        switch.await.map_err(internal)?.map_err(|cause| {
            let message = format!("the model {} cannot be loaded: {cause}", self.list[index].name);
            console::warn(&message);
            Failure::new(StatusCode::SERVICE_UNAVAILABLE, message)
        })
    }

    /// Runs for as long as the server does.
    pub async fn unload_idle(self: Arc<Self>, after: Duration) {
        loop {
            tokio::time::sleep(IDLE_CHECK).await;
            for model in &self.list {
                let is_idle = |state: &State| state.leases == 0 && state.last_used.elapsed() >= after;
                if model.is_loaded()
                    && is_idle(&model.state())
                    && let Ok(_turn) = self.switching.try_lock()
                {
                    self.unload(model).await;
                }
            }
        }
    }

    /// Once the server stops, waits for a load to be cancelled, or for an unloading model to save its conversations.
    pub async fn finish_switch(&self) {
        drop(self.switching.lock().await);
    }

    fn try_lease(self: &Arc<Self>, index: usize) -> Option<Lease> {
        let mut state = self.list[index].state();
        let engine = state.engine.clone().filter(|_| !state.is_draining)?;
        state.leases += 1;
        Some(Lease { engine, _release: Release { models: self.clone(), index } })
    }

    async fn load(self: &Arc<Self>, index: usize) -> Result<Lease> {
        let model = &self.list[index];
        loop {
            if let Some(lease) = self.try_lease(index) {
                return Ok(lease);
            }
            while self.list.iter().filter(|model| model.is_loaded()).count() >= self.most_loaded {
                self.make_room().await;
            }
            let context = Context { config: model.config.clone(), log: self.log.clone() };
            let stopping = self.stopping.clone();
            match on_own_thread(move || context.open_unless(|| stopping.has_begun())).await.flatten() {
                Ok(engine) => {
                    let mut state = model.state();
                    state.context = engine.plan().context;
                    state.engine = Some(engine);
                    self.loaded.notify_waiters();
                }
                Err(cause) if cause.kind() == ErrorKind::OutOfMemory && self.list.iter().any(Model::is_loaded) => {
                    self.make_room().await;
                }
                Err(cause) => return Err(cause),
            }
        }
    }

    /// Unloads the least recently used model, and one that is in use only if all are.
    async fn make_room(&self) {
        let rank = |model: &&Model| {
            let state = model.state();
            (state.leases > 0, state.last_used)
        };
        if let Some(model) = self.list.iter().filter(|model| model.is_loaded()).min_by_key(rank) {
            self.unload(model).await;
        }
    }

    /// Waits for the model's requests to end, and then until its memory is free and its conversations are saved.
    async fn unload(&self, model: &Model) {
        model.state().is_draining = true;
        loop {
            let released = self.released.notified();
            if model.state().leases == 0 {
                break;
            }
            released.await;
        }
        let engine = model.state().engine.take();
        model.state().is_draining = false;
        // Where no thread can be started, the engine is dropped on this one.
        on_own_thread(move || drop(engine)).await.ok();
        console::note(format_args!("unloaded {}", model.name));
    }
}
