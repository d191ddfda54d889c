//! Fetches the images, templates and files that a recipe names.

use std::fs::File;
use std::path::{Component, Path};
use std::sync::Arc;

use spacelet_error::{Error, Result};
use spacelet_image::ImageCommands;
use spacelet_image::cache::Progress;
use spacelet_image::source::{self, Dial, Mirror, Options};
use spacelet_protocol::Settings;

use super::access::{NetworkAccess, mirror_policy};
use super::dial::{checked_dialer, dialer};
use super::image::LayeredImage;
use super::recipe::Recipe;
use crate::Templates;
use crate::template::{TemplateContents, built_in_recipe};

/// As in a Dockerfile, the image that holds nothing.
pub(super) const EMPTY_SOURCE: &str = "scratch";

/// An image with the settings of its programs.
pub(super) struct Source<'a> {
    pub(super) image: LayeredImage<'a>,
    pub(super) settings: Settings,
    pub(super) commands: ImageCommands,
    /// The build arguments, if it is a stage.
    pub(super) arguments: Vec<(String, String)>,
}

pub(super) struct Fetcher<'a> {
    /// The name of the template that is being built.
    pub(super) name: &'a str,
    pub(super) recipe: &'a Recipe,
    pub(super) templates: &'a Templates,
    pub(super) access: &'a NetworkAccess,
    pub(super) progress: &'a dyn Fn(Progress),
}

impl<'a> Fetcher<'a> {
    /// `locate` adds the line that names the source to an error.
    pub(super) fn open(
        &self,
        text: &str,
        folder: &Path,
        locate: impl Fn(spacelet_image::Error) -> spacelet_image::Error,
    ) -> Result<Source<'a>> {
        let mut source = Source {
            image: LayeredImage::empty(&self.templates.home, &self.recipe.import, self.progress),
            // As in Docker, an image that names no account runs as root.
            settings: Settings {
                user: Some("root".into()),
                ..Settings::default()
            },
            commands: ImageCommands::default(),
            arguments: Vec::new(),
        };
        if let Some(template) = self.template(text)? {
            source.image.start_from_template(template.root.info);
            source.settings = template.settings;
            source.commands = template.commands;
        } else if text != EMPTY_SOURCE {
            self.check_confinement(text, folder)?;
            let cache = self.templates.home.cache();
            let imported = source::import(
                text,
                folder,
                &cache,
                &self.registry_options(text)?,
                self.progress,
            );
            let imported = imported.map_err(locate)?;
            source.image.start_from_layers(&imported.layers)?;
            source.settings.env = imported.env;
            source.settings.folder = imported.workdir;
            source.settings.user = imported.user.or(source.settings.user);
            source.commands = imported.commands;
        }
        Ok(source)
    }

    /// The options for the URL of an `ADD`, which has the network of steps.
    pub(super) fn download_options(&self) -> Result<Options> {
        let policy = self.access.for_downloads(self.recipe.given_policy())?;
        Ok(self.options_with(checked_dialer(policy, self.recipe.network.clone())?))
    }

    pub(super) fn download(
        &self,
        url: &str,
        checksum: Option<&str>,
        options: &Options,
    ) -> Result<File, spacelet_image::Error> {
        let home = &self.templates.home;
        source::download(
            url,
            checksum,
            &home.cache(),
            &home.layer_folder(),
            options,
            self.progress,
        )
    }

    fn template(&self, text: &str) -> Result<Option<TemplateContents>> {
        let found = match &self.recipe.find_template {
            Some(find) => find(text),
            // A template never builds on its own previous version, or each rebuild would add to the last.
            None if text != self.name && self.templates.is_user_template(text) => {
                Some((self.templates.clone(), text.to_owned()))
            }
            None => None,
        };
        match (found, built_in_recipe(text)) {
            (Some((templates, name)), _) => templates.contents(&name, self.progress).map(Some),
            (None, Some(_)) => self
                .templates
                .built_in_contents(text, self.progress)
                .map(Some),
            (None, None) => Ok(None),
        }
    }

    fn check_confinement(&self, text: &str, folder: &Path) -> Result<()> {
        let escapes = |part: &str| {
            Path::new(part)
                .components()
                .any(|component| matches!(component, Component::RootDir | Component::ParentDir))
        };
        let follows_link_out = || match source::Source::parse(text, folder) {
            Ok(source::Source::Path { path, .. } | source::Source::RootArchive(path)) => {
                let real = path.canonicalize().ok().zip(folder.canonicalize().ok());
                real.is_none_or(|(path, folder)| !path.starts_with(folder))
            }
            _ => false,
        };
        // The text is checked first, since the parser's errors would reveal which paths exist.
        let mut parts = text.trim_start_matches("docker://").split(':');
        if self.recipe.is_confined && (parts.any(escapes) || follows_link_out()) {
            return Err(Error::invalid(
                format!("the source {text:?}"),
                "must be a template, an image, or one of the files sent",
            ));
        }
        Ok(())
    }

    /// The options with which to pull the image `text`.
    fn registry_options(&self, text: &str) -> Result<Options> {
        let recipe = self.recipe;
        let mut options = recipe.import.clone();
        if recipe.has_ceiling {
            let dial = checked_dialer(recipe.given_policy(), recipe.network.clone())?;
            options = self.options_with(dial.clone());
            options.mirror_dial = Some(self.mirror_dialer(dial)?);
        } else {
            options.dial = recipe.network.clone().map(dialer).transpose()?;
        }
        if source::Source::registry_of(text) != source::Source::registry_of(recipe.first_source()) {
            options.credentials = None;
        }
        Ok(options)
    }

    /// `under_ceiling` is for the other hosts to which a mirror sends a request.
    fn mirror_dialer(&self, under_ceiling: Dial) -> Result<Dial> {
        let mirrors = self.recipe.import.mirrors.clone();
        let policy = mirror_policy(&self.recipe.given_policy(), &mirrors)?;
        let to_mirror = checked_dialer(policy, self.recipe.network.clone())?;
        Ok(Arc::new(move |host, port| {
            let is_server = |mirror: &Mirror| match mirror.server().strip_prefix(host) {
                Some("") => port == 443 || port == 80,
                rest => rest == Some(&format!(":{port}")),
            };
            let dial = if mirrors.iter().any(is_server) {
                &to_mirror
            } else {
                &under_ceiling
            };
            dial(host, port)
        }))
    }

    fn options_with(&self, dial: Dial) -> Options {
        let mut options = self.recipe.import.clone();
        options.dial = Some(dial);
        options.dial_has_proxy = true;
        options
    }
}
