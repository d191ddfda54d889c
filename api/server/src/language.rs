//! A language as `/v1` and MCP name it in JSON.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Language {
    #[default]
    Python,
    JavaScript,
    Bash,
}

impl From<Language> for spacelet_vmm::Language {
    fn from(language: Language) -> Self {
        match language {
            Language::Python => Self::Python,
            Language::JavaScript => Self::JavaScript,
            Language::Bash => Self::Bash,
        }
    }
}

impl From<spacelet_vmm::Language> for Language {
    fn from(language: spacelet_vmm::Language) -> Self {
        match language {
            spacelet_vmm::Language::JavaScript => Self::JavaScript,
            spacelet_vmm::Language::Bash => Self::Bash,
            _ => Self::Python,
        }
    }
}
