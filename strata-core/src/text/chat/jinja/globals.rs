//! The functions that a template finds in Jinja and in transformers.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use minijinja::value::{Object, ObjectRepr, Rest, ValueOrKwargs};
use minijinja::{Environment, Error, ErrorKind, State, Value, functions};
use minijinja_contrib::globals as contrib;

use super::html::pairs;
use super::python::Arguments;
use super::{failure, size};

const MAX_TIME_FORMAT_BYTES: usize = 256;

pub fn register(environment: &mut Environment) {
    // Jinja has no such function, and it writes out every variable at once.
    environment.remove_global("debug");
    environment.add_global("dict", Value::from_object(Dict));
    environment.add_function("namespace", |state: &mut State, given: Rest<ValueOrKwargs>| {
        let fields = Object::call(&Arc::new(Dict), state, &given.into_values())?;
        functions::namespace(Some(fields.into()))
    });
    environment.add_function("cycler", |items: Rest<Value>| {
        // It is not measured, so it must hold nothing that could grow.
        if items.is_empty() || items.iter().any(|item| item.as_object().is_some()) {
            return Err(failure("a cycler needs some strings or numbers"));
        }
        Ok(Value::from_object(Cycler { items: items.0, place: AtomicUsize::new(0) }))
    });
    environment.add_function("joiner", |given: Rest<ValueOrKwargs>| {
        let given = Arguments::bind(&given.into_values(), &["sep"])?;
        Ok::<_, Error>(contrib::joiner(given.get::<&str>("sep")?.map(Value::from)))
    });
    environment.add_function("lipsum", lipsum);
    environment.add_function("raise_exception", |state: &State, message: &Value| {
        size::of(state, message)?;
        Err::<String, _>(failure(message))
    });
    environment.add_function("strftime_now", strftime_now);
}

/// The function `dict`, with its method `fromkeys`.
#[derive(Debug)]
struct Dict;

impl Object for Dict {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn call(self: &Arc<Self>, state: &mut State, given: &[Value]) -> Result<Value, Error> {
        let mut fields = Vec::new();
        for source in given {
            size::charge(state, source.len().unwrap_or(0) * 2 * size::ITEM_BYTES)?;
            fields.extend(pairs(source)?);
        }
        new_dict(state, fields)
    }

    fn call_method(self: &Arc<Self>, state: &mut State, method: &str, given: &[Value]) -> Result<Value, Error> {
        let ("fromkeys", [keys, value @ ..]) = (method, given) else { return Err(ErrorKind::UnknownMethod.into()) };
        size::charge(state, keys.len().unwrap_or(0) * 2 * size::ITEM_BYTES)?;
        new_dict(state, keys.try_iter()?.map(|key| [key, value.first().cloned().unwrap_or(().into())]).collect())
    }
}

fn new_dict(state: &State, fields: Vec<[Value; 2]>) -> Result<Value, Error> {
    // A key is hashed whole.
    fields.iter().try_for_each(|[key, _]| size::charge(state, size::of(state, key)?.bytes))?;
    Ok(Value::from_pairs(fields.into_iter().map(|[key, value]| (key, value))))
}

#[derive(Debug)]
struct Cycler {
    items: Vec<Value>,
    place: AtomicUsize,
}

impl Object for Cycler {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        (key.as_str()? == "current").then(|| self.items[self.place.load(Ordering::Relaxed) % self.items.len()].clone())
    }

    fn call_method(self: &Arc<Self>, _: &mut State, method: &str, _: &[Value]) -> Result<Value, Error> {
        match method {
            "next" => Ok(self.items[self.place.fetch_add(1, Ordering::Relaxed) % self.items.len()].clone()),
            "reset" => {
                self.place.store(0, Ordering::Relaxed);
                Ok(().into())
            }
            _ => Err(ErrorKind::UnknownMethod.into()),
        }
    }

    fn render(self: &Arc<Self>, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("<cycler>")
    }
}

fn lipsum(state: &mut State, given: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let given = Arguments::bind(&given.into_values(), &["n", "html", "min", "max"])?;
    let is_html = given.flag("html", true);
    let paragraphs: usize = given.get("n")?.unwrap_or(5);
    let fewest: usize = given.get("min")?.unwrap_or(20);
    let most = given.get::<usize>("max")?.unwrap_or(100).max(fewest.saturating_add(1));
    size::charge(state, paragraphs.saturating_mul(most).saturating_mul(size::ITEM_BYTES))?;
    let words = ["ipsum", "dolor", "sit", "amet", "elit", "magna"];
    let paragraph = |_| {
        let rest = (1..fastrand::usize(fewest..most)).filter_map(|_| fastrand::choice(words));
        let text = Vec::from_iter(["Lorem"].into_iter().chain(rest)).join(" ");
        if is_html { format!("<p>{text}.</p>") } else { format!("{text}.") }
    };
    Ok(Vec::from_iter((0..paragraphs).map(paragraph)).join(if is_html { "\n" } else { "\n\n" }))
}

/// Python's time has no zone, and its locale is C.
fn strftime_now(format: &str) -> Result<String, Error> {
    if format.len() > MAX_TIME_FORMAT_BYTES {
        return Err(ErrorKind::OutOfFuel.into());
    }
    let fields = [("%c", "%a %b %e %T %Y"), ("%x", "%D"), ("%X", "%T"), ("%f", "%6f"), ("%Z", ""), ("%z", "")];
    let as_in_python =
        |part: &str| fields.iter().fold(part.to_owned(), |part, (field, ours)| part.replace(field, ours));
    let format = Vec::from_iter(format.split("%%").map(as_in_python)).join("%%");
    jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(failure)
}
