//! Addresses as people type them.

use ringwire::Address;

#[test]
fn common_spellings_are_understood() {
    for (typed, meant) in [
        ("TCP://Host:7000", "tcp://host:7000"),
        (" tcp://127.0.0.1:07000/\n", "tcp://127.0.0.1:7000"),
        ("verbs://[0:0::1]:0", "verbs://[::1]:0"),
        ("OFI+efa://db-1.example:1", "ofi+efa://db-1.example:1"),
        ("Local://My Engine/wal", "local://My Engine/wal"),
    ] {
        assert_eq!(typed.parse::<Address>().unwrap().to_string(), meant);
    }
}

#[test]
fn mistakes_are_named() {
    for (typed, cause) in [
        ("127.0.0.1:7000", "no scheme"),
        ("http://host:1", "not a known scheme"),
        ("tcp://host", "no port"),
        ("tcp://[::1]", "no port"),
        ("tcp://host:70000", "not a port"),
        ("tcp://::1:7000", "brackets"),
        ("tcp://:7000", "no host"),
        ("tcp://user@host:1", "not a host name"),
        ("local://", "1 to 80 bytes"),
        ("local://a\0b", "printable"),
    ] {
        let error = typed.parse::<Address>().unwrap_err().to_string();
        assert!(error.contains(cause), "{typed}: {error}");
    }
}
