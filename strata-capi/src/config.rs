//! `strata_config`: the settings and callbacks with which an engine opens.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use strata_core::{Config, Level, Log};

use crate::arguments::{Text, UserData, given};
use crate::error::{ErrorOut, call, make, quietly, strata_status};
use crate::results::{Arena, with_nul};

/// What an engine opens with. The engine keeps a copy, so a config may be changed or freed afterwards.
pub struct strata_config {
    pub(crate) settings: Config,
    pub(crate) log: Log,
    progress: (strata_progress_callback, UserData),
}

impl strata_config {
    fn new(settings: Config) -> Box<Self> {
        Box::new(Self { settings, log: Log::default(), progress: (None, UserData::NONE) })
    }

    /// Tells the host how far a load has come, and returns whether to go on.
    pub(crate) fn report(&self, loaded: u64, total: u64) -> bool {
        let (callback, user_data) = self.progress;
        callback.is_none_or(|callback| callback(user_data, loaded, total))
    }
}

/// How much a message matters.
#[repr(C)]
pub enum strata_log_level {
    StrataLogDebug = 0,
    StrataLogInfo = 1,
    /// Something that the user can act on.
    StrataLogWarning = 2,
}

/// Takes one message, without a line end. It runs on any thread, and on several at once.
pub type strata_log_callback =
    Option<extern "C" fn(user_data: UserData, level: strata_log_level, message: *const c_char)>;

/// Is told the bytes loaded and in all, on the thread that opens the engine and at most 20 times a second.
/// Returning false cancels the load.
pub type strata_progress_callback = Option<extern "C" fn(user_data: UserData, loaded: u64, total: u64) -> bool>;

/// A setting and its value.
#[repr(C)]
pub struct strata_setting {
    key: *const c_char,
    /// Its name in the environment.
    variable: *const c_char,
    value: *const c_char,
    /// "default", "architecture", "config", "config env", "environment" or "set".
    source: *const c_char,
    /// What a change can do to the model's output: "same", "rounding" or "lossy".
    effect: *const c_char,
    help: *const c_char,
}

/// A variable for the environment.
#[repr(C)]
pub struct strata_variable {
    name: *const c_char,
    value: *const c_char,
}

/// The defaults and the STRATA_ variables of the process. It reads no file.
#[unsafe(no_mangle)]
pub extern "C" fn strata_config_new(
    config: Option<&mut MaybeUninit<Box<strata_config>>>,
    error: ErrorOut,
) -> strata_status {
    make("config", config, error, || Ok(strata_config::new(Config::new())))
}

/// The same with a run config, such as strata-setup writes. A null `path` stands for the file in STRATA_CONFIG, else
/// ../etc/strata.toml beside the library, else that of the default prefix, else none.
#[unsafe(no_mangle)]
pub extern "C" fn strata_config_load(
    path: Text,
    config: Option<&mut MaybeUninit<Box<strata_config>>>,
    error: ErrorOut,
) -> strata_status {
    make("config", config, error, || Config::load(path.path()?).map(strata_config::new))
}

/// Sets one value, such as "model", "backend" or "max_context", above every other source.
#[unsafe(no_mangle)]
pub extern "C" fn strata_config_set(
    config: Option<&mut strata_config>,
    key: Text,
    value: Text,
    error: ErrorOut,
) -> strata_status {
    call(error, || given("config", config)?.settings.set(key.required("key")?, value.required("value")?))
}

/// Sets the Jinja source of a chat template, in place of the model's own and the setting "chat_template". Null takes
/// it away. It is checked as the model opens.
#[unsafe(no_mangle)]
pub extern "C" fn strata_config_set_chat_template(
    config: Option<&mut strata_config>,
    source: Text,
    error: ErrorOut,
) -> strata_status {
    call(error, || {
        given("config", config)?.settings.set_chat_template(source.optional("source")?);
        Ok(())
    })
}

/// Forgets whatever came from the environment of the process.
#[unsafe(no_mangle)]
pub extern "C" fn strata_config_ignore_environment(
    config: Option<&mut strata_config>,
    error: ErrorOut,
) -> strata_status {
    call(error, || given("config", config).map(|config| config.settings.ignore_environment()))
}

/// Sends the engine's messages to `callback`, or nowhere if that is null.
/// `user_data` must last until the config, its engines and their streams are all freed.
#[unsafe(no_mangle)]
pub extern "C" fn strata_config_set_log(
    config: Option<&mut strata_config>,
    callback: strata_log_callback,
    user_data: UserData,
    error: ErrorOut,
) -> strata_status {
    let log = callback.map(|callback| {
        move |level, message: &str| {
            let level = match level {
                Level::Debug => strata_log_level::StrataLogDebug,
                Level::Warning => strata_log_level::StrataLogWarning,
                _ => strata_log_level::StrataLogInfo,
            };
            callback(user_data, level, with_nul(message).as_ptr().cast());
        }
    });
    call(error, || given("config", config).map(|config| config.log = log.map(Log::new).unwrap_or_default()))
}

/// Has strata_engine_open report to `callback`, which may be null.
#[unsafe(no_mangle)]
pub extern "C" fn strata_config_set_progress(
    config: Option<&mut strata_config>,
    callback: strata_progress_callback,
    user_data: UserData,
    error: ErrorOut,
) -> strata_status {
    call(error, || given("config", config).map(|config| config.progress = (callback, user_data)))
}

/// Lists every setting with its present value.
#[unsafe(no_mangle)]
pub extern "C" fn strata_config_settings(
    config: Option<&strata_config>,
    settings: Option<&mut MaybeUninit<*mut *const strata_setting>>,
    error: ErrorOut,
) -> strata_status {
    make("settings", settings, error, || {
        let settings = given("config", config)?.settings.settings()?;
        Ok(Arena::release_list(&settings, |setting, arena| strata_setting {
            key: arena.text(setting.key),
            variable: arena.text(&setting.env),
            value: arena.text(&setting.value),
            source: arena.text(setting.source.name()),
            effect: arena.text(setting.output.name()),
            help: arena.text(setting.help),
        }))
    })
}

/// Lists the run config's [env] table. The GPU's runtime reads these variables from the process, so they must be
/// set before the first call that lists devices, plans or opens an engine.
#[unsafe(no_mangle)]
pub extern "C" fn strata_config_environment(
    config: Option<&strata_config>,
    variables: Option<&mut MaybeUninit<*mut *const strata_variable>>,
    error: ErrorOut,
) -> strata_status {
    make("variables", variables, error, || {
        let variables = given("config", config)?.settings.environment();
        Ok(Arena::release_list(variables, |(name, value), arena| strata_variable {
            name: arena.text(name),
            value: arena.text(value),
        }))
    })
}

/// Sets those of them that the process lacks, but for the STRATA_ ones, which count already.
/// No other call changes the environment. As with setenv, no other thread may be using it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn strata_config_apply_environment(
    config: Option<&strata_config>,
    error: ErrorOut,
) -> strata_status {
    // SAFETY: the caller's promise.
    call(error, || given("config", config).map(|config| unsafe { config.settings.apply_environment() }))
}

#[unsafe(no_mangle)]
pub extern "C" fn strata_config_free(config: Option<Box<strata_config>>) {
    quietly(|| drop(config));
}
