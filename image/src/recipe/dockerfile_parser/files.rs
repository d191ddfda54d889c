//! Reads a `COPY` or an `ADD`.

use super::Parser;
use super::lines::{self, Line};
use crate::recipe::dialect::Dialect;
use crate::recipe::instruction::{CopyArguments, Kind};
use crate::recipe::mount::parse_flag;
use crate::recipe::variables::Word;

impl Parser {
    pub(super) fn copy(&self, line: &Line) -> Result<Kind, String> {
        let keyword = line.keyword.as_str();
        let (flags, rest) = lines::split_flags(&line.arguments, self.escape);
        let mut sources = if line.heredocs.is_empty() {
            self.paths(rest)?
        } else {
            self.paths_beside_heredocs(rest)?
        };
        let target = sources
            .pop()
            .filter(|_| sources.len() + line.heredocs.len() > 0);
        let target = target.ok_or_else(|| format!("{keyword} needs a source and a target"))?;
        let mut copy = CopyArguments::new(sources, target, Dialect::Docker);
        copy.is_add = keyword == "ADD";
        for heredoc in &line.heredocs {
            let word = if heredoc.is_quoted {
                Word::Literal
            } else {
                Word::Heredoc
            };
            copy.texts
                .push((heredoc.delimiter.clone(), word(heredoc.body.clone())));
        }
        for (flag, value) in flags {
            let word = || {
                if value.is_empty() {
                    return Err(format!("{keyword} {flag} needs a value, after ="));
                }
                self.word(value)
            };
            match (keyword, flag) {
                (_, "--chown") => copy.chown = Some(word()?),
                (_, "--chmod") => copy.chmod = Some(word()?),
                (_, "--exclude") => copy.excludes.push(word()?),
                // These only change how Docker caches, and how it clones.
                (_, "--link") | ("ADD", "--keep-git-dir") => _ = parse_flag(flag, value)?,
                ("COPY", "--from") => copy.from = Some(word()?),
                ("COPY", "--parents") => copy.keeps_parents = parse_flag(flag, value)?,
                ("ADD", "--checksum") => copy.checksum = Some(word()?),
                ("ADD", "--unpack") => copy.unpacks = Some(parse_flag(flag, value)?),
                _ => return Err(format!("{keyword} has no option {flag}")),
            }
        }
        Ok(Kind::Copy(copy.into()))
    }

    fn paths_beside_heredocs(&self, text: &str) -> Result<Vec<Word>, String> {
        let mut paths = Vec::new();
        let mut words = lines::words(text, self.escape).into_iter();
        while let Some(word) = words.next() {
            match word.strip_prefix("<<") {
                Some("" | "-") => _ = words.next(),
                Some(_) => {}
                None => paths.push(self.word(word)?),
            }
        }
        Ok(paths)
    }
}
