//! BuildKit's status updates as plain lines, each after its step's number.

use std::collections::{HashMap, VecDeque};

use buildkit_proto::moby::buildkit::v1::StatusResponse;
use tokio::sync::mpsc::UnboundedSender;

const LINES_KEPT: usize = 20;
const LONGEST_LINE: usize = 4096;

pub struct Log {
    out: UnboundedSender<String>,
    steps: HashMap<String, Step>,
}

#[derive(Default)]
struct Step {
    number: usize,
    announced: bool,
    failed: bool,
    partial: Vec<u8>,
    last_lines: VecDeque<String>,
}

impl Log {
    pub fn new(out: UnboundedSender<String>) -> Self {
        Self {
            out,
            steps: HashMap::new(),
        }
    }

    pub fn add(&mut self, update: StatusResponse) {
        let out = self.out.clone();
        for vertex in update.vertexes {
            if vertex.started.is_none() && vertex.completed.is_none() {
                continue;
            }
            let step = self.step(vertex.digest);
            // One step's failure cancels those beside it.
            step.failed = !vertex.error.is_empty() && !vertex.error.ends_with("context canceled");
            if !step.announced {
                step.announced = true;
                let _ = out.send(format!("#{} {}", step.number, vertex.name));
            }
            if vertex.cached && vertex.completed.is_some() {
                let _ = out.send(format!("#{} cached", step.number));
            }
        }
        for log in update.logs {
            let step = self.step(log.vertex);
            for byte in log.msg {
                if byte == b'\n' || step.partial.len() == LONGEST_LINE {
                    step.end_line(&out);
                }
                if byte != b'\n' {
                    step.partial.push(byte);
                }
            }
        }
    }

    /// Ends the log, and gives the digest and the last lines of the step that failed.
    pub fn finish(mut self) -> Option<(String, Vec<String>)> {
        for step in self
            .steps
            .values_mut()
            .filter(|step| !step.partial.is_empty())
        {
            step.end_line(&self.out);
        }
        let failed = self
            .steps
            .into_iter()
            .filter(|(_, step)| step.failed)
            .min_by_key(|(_, step)| step.number);
        failed.map(|(digest, step)| (digest, step.last_lines.into()))
    }

    fn step(&mut self, digest: String) -> &mut Step {
        let number = self.steps.len() + 1;
        self.steps.entry(digest).or_insert_with(|| Step {
            number,
            ..Step::default()
        })
    }
}

impl Step {
    /// Of a line that redraws itself, as a progress bar does, only the last state is kept.
    fn end_line(&mut self, out: &UnboundedSender<String>) {
        let bytes = std::mem::take(&mut self.partial);
        let line = String::from_utf8_lossy(&bytes)
            .trim_end()
            .rsplit('\r')
            .next()
            .unwrap_or_default()
            .to_owned();
        let _ = out.send(format!("#{} {line}", self.number));
        if self.last_lines.len() == LINES_KEPT {
            self.last_lines.pop_front();
        }
        self.last_lines.push_back(line);
    }
}
