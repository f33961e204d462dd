use memra_core::ErrorKind;

/// Why a model's config could not be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// The text is not a JSON object.
    #[error("it is not JSON, or not an object: {0}")]
    Syntax(String),
    /// A setting is needed, and the family has no default for it.
    #[error("it has no `{0}`")]
    Missing(&'static str),
    /// A setting has a value that it cannot have.
    #[error("`{key}` is not {expected}")]
    #[non_exhaustive]
    Invalid {
        /// The setting.
        key: &'static str,
        /// What it must be.
        expected: &'static str,
    },
    /// The family is not known, and the model may have layers other than full attention.
    #[error(
        "its family ({}) is not known, and `{key}` suggests that it is not plainly dense",
        model_type.as_deref().unwrap_or("it has no `model_type`")
    )]
    #[non_exhaustive]
    UnknownFamily {
        /// The config's `model_type`.
        model_type: Option<String>,
        /// The setting that gave it away.
        key: String,
    },
    /// The config asks for something whose size is not known.
    #[error("{0}")]
    Unsupported(String),
}

impl ConfigError {
    /// Always [`ErrorKind::Invalid`]: reading the same text again cannot succeed.
    pub fn kind(&self) -> ErrorKind {
        ErrorKind::Invalid
    }
}
