//! What the engine's tests share.

use allrail_engine::{CallExtra, Details, Engine, GroupIndex, Memory, Request};
use allrail_rail::Span;
use allrail_types::Call;

/// Submits `call` in place, on zeroed elements of one byte, and returns its buffer.
pub fn submit(engine: &mut Engine<()>, call: Call) -> Span {
    let output = Span::of_mut(vec![0u8; call.count as usize].leak());
    let memory = Memory::new(None, output, CallExtra::None);
    let request =
        Request { group: GroupIndex::WORLD, call, memory, details: Details::None, timeout: None };
    // SAFETY: the output is leaked, and nothing else uses it.
    unsafe { engine.submit(&request, ()) }.unwrap();
    output
}
