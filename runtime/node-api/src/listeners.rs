use tokio::sync::mpsc;

use crate::SandboxStatus;

/// The other ends of [`Node::changes`](crate::Node::changes).
#[derive(Default)]
pub struct Listeners(Vec<mpsc::UnboundedSender<SandboxStatus>>);

impl Listeners {
    pub fn add(&mut self) -> mpsc::UnboundedReceiver<SandboxStatus> {
        let (sender, receiver) = mpsc::unbounded_channel();
        self.0.push(sender);
        receiver
    }

    pub fn tell(&mut self, status: &SandboxStatus) {
        self.0
            .retain(|listener| listener.send(status.clone()).is_ok());
    }
}
