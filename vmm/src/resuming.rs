//! Starts sandboxes from the saved sandboxes in a store.

use spacelet_error::Result;

use crate::sandbox::SandboxBuilder;
use crate::saving::Store;
use crate::template::Template;

impl Store {
    /// Prepares to continue the sandbox saved as `name`, with the id that it had. Its policy and
    /// mounts were not saved, so set them again. The saved state stays until it is replaced or removed.
    ///
    /// If this machine's CPU can't continue it, the error is [`Error::Saved`](crate::Error::Saved)
    /// with the reason.
    pub fn resume(&self, name: &str) -> Result<SandboxBuilder> {
        let (source, sandbox_id) = self.load(name)?;
        Ok(SandboxBuilder::new(source).id(sandbox_id))
    }

    /// A template whose sandboxes are copies of the sandbox saved as `name`, each with a new id.
    pub fn template(&self, name: &str) -> Result<Template> {
        let (source, _) = self.load(name)?;
        Ok(Template::new(source))
    }

    /// Prepares to boot a new sandbox on the disk of the sandbox saved as `name`, on any CPU. It
    /// has the files, but none of the processes or memory, and so nothing from `/run` or
    /// `/dev/shm`.
    pub fn recover(&self, name: &str) -> Result<SandboxBuilder> {
        Ok(SandboxBuilder::new(self.load_disk(name)?).booting())
    }
}
