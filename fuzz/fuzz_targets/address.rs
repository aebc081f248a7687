#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| ringwire_endpoint::checks::address(bytes));
