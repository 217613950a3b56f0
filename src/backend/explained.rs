//! Adds the likely cause to an `errno`, without losing the `errno`.

use std::{error, fmt, io};

#[derive(Debug)]
struct Explained {
    explanation: &'static str,
    source: io::Error,
}

/// Wraps `source` in an error of the same kind that also says what it means here.
pub(super) fn explained(source: io::Error, explanation: &'static str) -> io::Error {
    io::Error::new(source.kind(), Explained { explanation, source })
}

impl fmt::Display for Explained {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.explanation, self.source)
    }
}

impl error::Error for Explained {
    fn source(&self) -> Option<&(dyn error::Error + 'static)> {
        Some(&self.source)
    }
}
