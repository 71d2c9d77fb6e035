//! Just enough of the Dockerfile format to find its base images and its commands. Edits keep every line's number.

use std::{collections::HashMap, ops::Range};

pub(super) struct Dockerfile(String);

/// The places of an instruction's words, the keyword first.
type Instruction = Vec<Range<usize>>;

const NATIVE_PLATFORM: &str = if cfg!(target_arch = "aarch64") { "linux/arm64" } else { "linux/amd64" };

struct Stage {
    alias: String,
    /// Of what it uses, those that are no stages: where each is named, and its name.
    images: Vec<(Range<usize>, String)>,
    is_native: bool,
    /// What it starts from, copies from or mounts.
    uses: Vec<String>,
}

impl Dockerfile {
    pub fn new(bytes: &[u8]) -> Self {
        Self(encoding_rs::UTF_8.decode(bytes).0.replace("\r\n", "\n"))
    }

    pub fn text(&self) -> &str {
        &self.0
    }

    /// The images of the stages that the last one needs, where they are for this machine's platform.
    pub fn base_images(&self) -> Vec<String> {
        let stages = self.stages();
        let (mut needed, mut images) = (Vec::new(), Vec::new());
        for (index, stage) in stages.iter().enumerate().rev() {
            if index + 1 == stages.len() || needed.contains(&&stage.alias) || needed.contains(&&index.to_string()) {
                needed.extend(&stage.uses);
                images.extend(stage.images.iter().rev().filter(|_| stage.is_native).map(|(_, name)| name.clone()));
            }
        }
        images.reverse();
        images
    }

    pub fn with_images(mut self, replace: impl Fn(&str) -> String) -> Self {
        for (place, name) in self.stages().into_iter().flat_map(|stage| stage.images).rev() {
            self.0.replace_range(place, &replace(&name));
        }
        self
    }

    /// Puts text between each `RUN`'s flags and its command, where a POSIX shell is to run that.
    pub fn with_before_each_command(mut self, addition: &str) -> Self {
        let (mut places, mut has_shell) = (Vec::new(), true);
        for words in self.instructions() {
            match self.word(&words, 0).to_uppercase().as_str() {
                "FROM" => has_shell = true,
                "SHELL" => {
                    has_shell = words.iter().any(|word| {
                        ["/sh\"", "\"sh\"", "ash\""].iter().any(|shell| self.0[word.clone()].contains(shell))
                    })
                }
                "RUN" if has_shell => {
                    let command = words[1..].iter().find(|word| !self.0[(*word).clone()].starts_with("--"));
                    let is_shell_form = |word: &&Range<usize>| {
                        let rest = &self.0[word.start..];
                        !rest.starts_with("<<")
                            && !rest.strip_prefix('[').is_some_and(|list| {
                                list.trim_start_matches([' ', '\\', '\n']).starts_with('"') && !list.starts_with(" \"$")
                            })
                    };
                    places.extend(command.filter(is_shell_form).map(|word| word.start));
                }
                _ => {}
            }
        }
        places.into_iter().rev().for_each(|place| self.0.insert_str(place, addition));
        self
    }

    /// With the defaults of the leading `ARG`s filled in.
    fn stages(&self) -> Vec<Stage> {
        let (mut arguments, mut stages) = (HashMap::new(), Vec::<Stage>::new());
        for words in self.instructions() {
            let texts = || words[1..].iter().map(|word| &self.0[word.clone()]);
            let flags = || texts().take_while(|word| word.starts_with("--"));
            let aliases: Vec<_> = stages.iter().map(|stage| stage.alias.clone()).collect();
            // What is still unexpanded is left to the builder.
            let is_image =
                |name: &str| name != "scratch" && !name.contains('$') && !aliases.contains(&name.to_lowercase());
            match (self.word(&words, 0).to_uppercase().as_str(), stages.last_mut()) {
                ("ARG", None) => {
                    for (name, value) in texts().filter_map(|word| word.split_once('=')) {
                        arguments.insert(name, expand(value.trim_matches(['"', '\'']), &arguments));
                    }
                }
                ("FROM", _) => {
                    let index = 1 + flags().count();
                    let Some(place) = words.get(index) else { continue };
                    let name = expand(self.word(&words, index), &arguments);
                    let uses = vec![name.to_lowercase()];
                    let is_native = flags().all(|flag| flag.ends_with(NATIVE_PLATFORM) || flag.contains("PLATFORM"));
                    let alias = self.word(&words, index + 2).to_lowercase();
                    stages.push(Stage {
                        alias,
                        images: is_image(&name).then(|| (place.clone(), name)).into_iter().collect(),
                        is_native,
                        uses,
                    });
                }
                ("COPY" | "RUN", Some(stage)) => {
                    for source in flags().filter_map(|flag| flag.split_once("from=")?.1.split(',').next()) {
                        stage.uses.push(source.to_lowercase());
                        // A bare word may be a stage's number, or a stage that comes later.
                        let is_named_in_full = source.contains(['/', ':']) && !source.contains(['"', '\'']);
                        let place = self.place_of(source);
                        stage.images.extend((is_named_in_full && is_image(source)).then(|| (place, source.into())));
                    }
                }
                _ => {}
            }
        }
        stages
    }

    fn word(&self, words: &Instruction, index: usize) -> &str {
        words.get(index).map_or("", |word| &self.0[word.clone()])
    }

    /// `part` is a slice of the text.
    fn place_of(&self, part: &str) -> Range<usize> {
        let start = part.as_ptr().addr() - self.0.as_ptr().addr();
        start..start + part.len()
    }

    fn instructions(&self) -> Vec<Instruction> {
        let (mut all, mut words, mut here_documents) = (Vec::new(), Instruction::new(), Vec::new());
        for line in self.0.lines() {
            if words.is_empty() && !here_documents.is_empty() {
                if here_documents[0] == line.trim() {
                    here_documents.remove(0);
                }
                continue;
            }
            if line.trim().is_empty() || line.trim_start().starts_with('#') {
                continue;
            }
            let continued = line.trim_end().strip_suffix('\\');
            for word in continued.unwrap_or(line).split_whitespace() {
                words.push(self.place_of(word));
                let delimiter = word.strip_prefix("<<").map(|rest| rest.trim_matches(['-', '"', '\'']));
                here_documents.extend(delimiter.filter(|delimiter| delimiter.starts_with(char::is_alphabetic)));
            }
            if continued.is_none() && !words.is_empty() {
                all.push(std::mem::take(&mut words));
            }
        }
        all
    }
}

fn expand(text: &str, arguments: &HashMap<&str, String>) -> String {
    let mut pieces = text.split('$');
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(first, |expanded, piece| {
        let bare = || piece.split_at(piece.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(piece.len()));
        let (name, rest) = piece.strip_prefix('{').and_then(|braced| braced.split_once('}')).unwrap_or_else(bare);
        expanded + &arguments.get(name).map_or(format!("${piece}"), |value| format!("{value}{rest}"))
    })
}

#[cfg(test)]
mod tests {
    use super::Dockerfile;

    #[test]
    fn stages_and_scratch_are_not_images_and_arguments_are_filled_in() {
        let text = "\u{feff}# c\r\nARG TAG=\"3.12\"\r\nfrom python:${TAG}-slim AS Build\r\nRUN <<E\r\nFROM no\r\nE\r\nFROM build\r\nFROM scratch\r\nFROM \\\r\n  other\r\nFROM $UNSET\r\nCOPY --from=1 a b\r\nRUN --mount=from=3,target=/a b\r\n";
        let dockerfile = Dockerfile::new(text.as_bytes());
        assert_eq!(dockerfile.base_images(), ["python:3.12-slim", "other"]);
        assert_eq!(
            dockerfile.with_images(|name| format!("site/{name}")).base_images(),
            ["site/python:3.12-slim", "site/other"]
        );
    }

    #[test]
    fn an_image_that_is_copied_from_or_mounted_is_pulled_like_a_base() {
        let text =
            "FROM a AS b\nFROM c\nCOPY --from=r.io/d:1 x y\nRUN --mount=from=e:2,target=/e --mount=from=b,target=/b z";
        let mirrored = Dockerfile::new(text.as_bytes()).with_images(|name| format!("site/{name}"));
        assert_eq!(mirrored.base_images(), ["site/a", "site/c", "site/r.io/d:1", "site/e:2"]);
    }

    #[test]
    fn only_shell_commands_get_the_addition() {
        let lines = [
            "FROM a",
            "RUN @x \\",
            " && y",
            "RUN --mount=type=cache,target=/c \\",
            " # why",
            " @z",
            "RUN [\"x\"]",
            "RUN @[ -f a ]",
            "SHELL [\"python\", \"-c\"]",
            "RUN pass",
        ];
        let expected = lines.join("\n");
        assert_eq!(
            Dockerfile::new(expected.replace('@', "").as_bytes()).with_before_each_command("@").text(),
            expected
        );
    }

    #[test]
    fn every_image_gets_its_mirror_but_only_those_in_use_here_are_pulled() {
        let text = format!(
            "FROM big AS unused\nFROM --platform=linux/s390x far AS far\nFROM --platform={} near\nCOPY --from=far a b",
            super::NATIVE_PLATFORM
        );
        let dockerfile = Dockerfile::new(text.as_bytes()).with_images(|name| format!("site/{name}"));
        assert_eq!(
            (dockerfile.text().matches("site/").count(), dockerfile.base_images()),
            (3, vec!["site/near".into()])
        );
    }
}
