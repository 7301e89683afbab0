use std::collections::BTreeMap;
use std::path::PathBuf;

use aenv_dsl::{Action, Loaded, Phrase, Spec};

/// A temporary folder whose `main.aenv.kdl` is what gets loaded.
pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    pub fn with(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        self.write(name, content);
        self
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.path(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }

    pub fn load_with(&self, content: impl AsRef<[u8]>, vars: &[(&str, &str)]) -> Loaded {
        self.write("main.aenv.kdl", content);
        let vars: BTreeMap<_, _> = vars
            .iter()
            .map(|(name, value)| (name.to_string(), value.to_string()))
            .collect();
        aenv_dsl::load(&self.path("main.aenv.kdl"), &vars)
    }

    pub fn load(&self, content: impl AsRef<[u8]>) -> Loaded {
        self.load_with(content, &[])
    }

    #[track_caller]
    pub fn spec(&self, content: impl AsRef<[u8]>) -> Spec {
        let loaded = self.load(content);
        assert!(loaded.spec.is_some(), "{}", loaded.diagnostics);
        loaded.spec.unwrap()
    }

    /// What the user would read.
    #[track_caller]
    pub fn errors(&self, content: impl AsRef<[u8]>) -> String {
        self.load(content)
            .into_result()
            .expect_err("the file was accepted")
            .to_string()
    }
}

pub fn names(spec: &Spec) -> Vec<&str> {
    spec.nodes.iter().map(|node| node.name.as_str()).collect()
}

/// The value that each node's first step gives the variable `V`.
pub fn values(spec: &Spec) -> Vec<&str> {
    let actions = spec.nodes.iter().map(|node| &node.steps()[0].action);
    actions
        .map(|action| match action {
            Action::Env(env) if let Phrase::Plain(value) = &env["V"] => value.as_str(),
            _ => panic!("{action}"),
        })
        .collect()
}

/// The nodes as JSON, without where they were written.
pub fn meaning(spec: &Spec) -> serde_json::Value {
    fn strip(value: &mut serde_json::Value) {
        match value {
            serde_json::Value::Object(fields) => {
                fields.retain(|key, _| !key.ends_with("place"));
                fields.values_mut().for_each(strip);
            }
            serde_json::Value::Array(elements) => elements.iter_mut().for_each(strip),
            _ => {}
        }
    }
    let mut nodes = serde_json::to_value(&spec.nodes).unwrap();
    strip(&mut nodes);
    nodes
}

#[track_caller]
pub fn assert_says(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

pub fn utf16(text: &str, unit: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(unit).collect()
}
