//! Puts checks around a compiled template's instructions: operands are paid for, and results are bounded.
//!
//! MiniJinja has no hook for its operators, so each check is a call of a test or a filter that is registered here.

use std::collections::HashSet;

use minijinja::machinery::{Instruction, Instructions};
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::cost::{self, CHEAP_FILTERS, CHEAP_TESTS};
use super::python::is_float;
use super::size;
use crate::text::Cancellation;

const CHARGE_VALUE: &str = "strata_charge_value";
const CHARGE_OBJECT: &str = "strata_charge_object";
const CHARGE_TEXT: &str = "strata_charge_text";
const CHARGE_SEARCH: &str = "strata_charge_search";
const CHARGE_CALL: &str = "strata_charge_call";
const CHECK_STORABLE: &str = "strata_check_storable";
const IS_OBJECT: &str = "strata_is_object";
const NEEDS_TEXT: &str = "strata_needs_text";
const PERCENT_FORMAT: &str = "strata_percent_format";
const BOUNDED: &str = "strata_bounded";
/// Has a test or a filter looked up by its name each time. MiniJinja remembers those that have a number below the limit.
const BY_NAME: u8 = u8::MAX;
const NUMBERED_TESTS: usize = 50;
/// A constant of up to so many bytes costs no more to read than its instruction has paid.
const SHORT_BYTES: usize = 64;

pub fn register(environment: &mut Environment, cancellation: &Cancellation) {
    let mut add_charge = |name: &'static str, applies: fn(&Value) -> bool| {
        let cancellation = cancellation.clone();
        environment.add_test(name, move |state: &State, value: &Value| {
            if cancellation.is_cancelled() {
                return Err(Error::from(ErrorKind::OutOfFuel));
            }
            if applies(value) {
                size::charge(state, size::of(state, value)?.bytes)?;
            }
            Ok(true)
        });
    };
    add_charge(CHARGE_VALUE, |_| true);
    add_charge(CHARGE_OBJECT, is_object);
    add_charge(CHARGE_SEARCH, |value| value.kind() != ValueKind::Map);
    add_charge(CHARGE_TEXT, |value| value.as_str().is_some());
    environment.add_test(CHARGE_CALL, |state: &State, operands: &Value, name: &str| {
        let mut operands = operands.try_iter()?;
        let subject = operands.next().unwrap_or_default();
        cost::charge_call(state, name, &subject, &operands.collect::<Vec<_>>()).map(|()| true)
    });
    environment.add_test(CHECK_STORABLE, |value: &Value| size::check_storable(value).map(|()| true));
    environment.add_test(NEEDS_TEXT, |state: &State, value: &Value| match is_object(value) {
        true => size::charge(state, size::of(state, value)?.bytes).map(|()| true),
        false => Ok(is_float(value)),
    });
    environment.add_test(IS_OBJECT, is_object);
    environment.add_filter(BOUNDED, size::bounded);
    environment.add_filter(PERCENT_FORMAT, percent_format);
}

/// `pattern % values`, which MiniJinja has only as a filter.
fn percent_format(state: &mut State, pattern: &Value, values: &Value) -> Result<Value, Error> {
    let mut operands = vec![pattern.clone()];
    if values.is_tuple() {
        operands.extend(values.try_iter()?)
    } else {
        operands.push(values.clone())
    }
    cost::charge_call(state, "format", pattern, &operands[1..])?;
    state.apply_filter("format", &operands)
}

fn is_object(value: &Value) -> bool {
    value.as_object().is_some()
}

pub fn insert<'source>(original: &Instructions<'source>) -> Instructions<'source> {
    let mut guarded = Guarded(Vec::new());
    // For each original instruction, where its checks start, and where it is itself.
    let mut starts = Vec::new();
    let mut places = Vec::new();
    let originals = || (0..).map_while(|index| original.get(index));
    let targets: HashSet<u32> =
        originals().filter_map(|instruction| jump_target(&mut instruction.clone()).copied()).collect();
    let mut previous = None;
    for (index, instruction) in (0..).zip(originals()) {
        starts.push(guarded.0.len() as u32);
        let on_top = previous.replace(instruction).filter(|_| !targets.contains(&index));
        guarded.check_operands(instruction, on_top.is_some_and(loads_short_text));
        places.push(guarded.0.len());
        guarded.0.push(instruction.clone());
        guarded.bound_result(instruction);
    }
    starts.push(guarded.0.len() as u32);
    for place in places {
        if let Some(target) = jump_target(&mut guarded.0[place]) {
            *target = starts[*target as usize];
        }
    }
    let mut instructions = Instructions::new(original.name(), original.source());
    let mut tests = Vec::new();
    for mut instruction in guarded.0 {
        if let Instruction::PerformTest(name, _, number) = &mut instruction {
            tests.extend(Some(*name).filter(|name| tests.len() < NUMBERED_TESTS && !tests.contains(name)));
            *number = tests.iter().position(|test| test == name).map_or(BY_NAME, |place| place as u8);
        }
        instructions.add(instruction);
    }
    instructions
}

fn loads_short_text(instruction: &Instruction) -> bool {
    matches!(instruction, Instruction::LoadConst(value) if value.as_str().is_some_and(|text| text.len() <= SHORT_BYTES))
}

fn jump_target<'a>(instruction: &'a mut Instruction) -> Option<&'a mut u32> {
    use Instruction::*;
    match instruction {
        Iterate(target) | Jump(target) | BuildMacro(_, target, _) => Some(target),
        JumpIfFalse(target) | JumpIfFalseOrPop(target) | JumpIfTrueOrPop(target) => Some(target),
        _ => None,
    }
}

/// Instructions of a stack machine. Every check leaves the stack as it found it.
struct Guarded<'source>(Vec<Instruction<'source>>);

impl Guarded<'_> {
    fn check_operands(&mut self, instruction: &Instruction, has_short_text_on_top: bool) {
        use Instruction::*;
        match *instruction {
            Eq | Ne | GetItem if has_short_text_on_top => {}
            // A comparison reads no more than its smaller side.
            Eq | Ne | Gt | Gte | Lt | Lte => self.test_top(CHARGE_VALUE),
            In => self.test_top_two(CHARGE_SEARCH, CHARGE_VALUE),
            CompareAndPreserve(_) => self.test_top_two(CHARGE_VALUE, CHARGE_VALUE),
            GetItem => self.test_top_two(CHARGE_VALUE, CHARGE_TEXT),
            StringConcat => (0..2).for_each(|_| self.swap_in_text()),
            Rem => {
                let own = self.0.len() as u32 + 8;
                self.0.extend([Swap, DupTop, PerformTest("string", Some(1), BY_NAME), JumpIfFalse(own - 1), Swap]);
                self.0.extend([ApplyFilter(PERCENT_FORMAT, Some(2), BY_NAME), Jump(own + 1), Swap]);
            }
            Emit => self.test_top(CHARGE_OBJECT),
            SetAttr(_) => self.test_second(CHECK_STORABLE),
            ApplyFilter(name, count, _) if !CHEAP_FILTERS.contains(&name) => self.charge_call(name, count),
            PerformTest(name, count, _) if !CHEAP_TESTS.contains(&name) => self.charge_call(name, count),
            CallMethod(name, count) => self.charge_call(name, count),
            _ => {}
        }
    }

    fn bound_result(&mut self, instruction: &Instruction) {
        use Instruction::*;
        let is_literal = matches!(instruction, BuildList(_) | BuildTuple(_) | BuildMap(_));
        let is_call = matches!(instruction, ApplyFilter(..) | CallFunction(..) | CallMethod(..) | CallObject(_));
        if is_literal || is_call || matches!(instruction, Add | Mul | Slice) {
            let test = [DupTop, PerformTest(IS_OBJECT, Some(1), BY_NAME)];
            let end = self.0.len() + test.len() + 2;
            self.0.extend(test);
            self.0.extend([JumpIfFalse(end as u32), ApplyFilter(BOUNDED, Some(1), BY_NAME)]);
        }
    }

    /// Swaps the two operands, after making text of the top one if MiniJinja would not write it as Python does.
    fn swap_in_text(&mut self) {
        use Instruction::*;
        let end = self.0.len() as u32 + 4;
        self.0.extend([DupTop, PerformTest(NEEDS_TEXT, Some(1), BY_NAME), JumpIfFalse(end)]);
        self.0.extend([ApplyFilter("string", Some(1), BY_NAME), Swap]);
    }

    fn test_top(&mut self, name: &'static str) {
        self.0.extend([Instruction::DupTop, Instruction::PerformTest(name, Some(1), BY_NAME), Instruction::DiscardTop]);
    }

    fn test_second(&mut self, name: &'static str) {
        self.0.push(Instruction::Swap);
        self.test_top(name);
        self.0.push(Instruction::Swap);
    }

    fn test_top_two(&mut self, top: &'static str, second: &'static str) {
        self.test_top(top);
        self.test_second(second);
    }

    /// Without a `count`, the number of operands lies on top of them. Unpacking puts it there.
    fn charge_call(&mut self, name: &str, count: Option<u16>) {
        use Instruction::*;
        self.0.extend([BuildList(count.map(usize::from)), DupTop, LoadConst(name.into())]);
        self.0.extend([PerformTest(CHARGE_CALL, Some(2), BY_NAME), DiscardTop, UnpackLists(1)]);
        self.0.extend(count.map(|_| DiscardTop));
    }
}
