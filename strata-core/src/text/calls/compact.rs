//! Copies a JSON object or list as it is written: without white space, and with the slips that models make mended.

#[derive(Default)]
pub struct CompactJson {
    /// The brackets that are still owed, innermost last.
    owed: Vec<char>,
    in_string: bool,
    escaped: bool,
    /// A comma is written only once something but a closing bracket follows it.
    has_comma: bool,
    /// A space is kept only where two numbers or words would become one.
    has_space: bool,
}

impl CompactJson {
    /// Returns whether this character ends the value. A closing tag may do so in place of the last brackets.
    pub fn push(&mut self, character: char, json: &mut String) -> bool {
        match character {
            '\0'..' ' if self.in_string && !self.escaped => {
                *json += serde_json::Value::from(character.to_string()).to_string().trim_matches('"');
            }
            _ if self.in_string => {
                json.push(character);
                self.in_string = self.escaped || character != '"';
                self.escaped = !self.escaped && character == '\\';
            }
            _ if character.is_whitespace() => self.has_space = true,
            ',' if !self.has_comma => self.has_comma = true,
            '<' => json.extend(self.owed.drain(..).rev()),
            '}' | ']' => {
                self.has_comma = false;
                self.owed.pop();
                json.push(character);
            }
            _ => {
                if std::mem::take(&mut self.has_comma) {
                    json.push(',');
                } else if self.has_space && json.ends_with(char::is_alphanumeric) {
                    json.push(' ');
                }
                self.has_space = false;
                self.in_string = character == '"';
                self.owed.extend([('{', '}'), ('[', ']')].iter().find(|pair| pair.0 == character).map(|pair| pair.1));
                json.push(character);
            }
        }
        self.owed.is_empty()
    }

    pub fn depth(&self) -> usize {
        self.owed.len()
    }

    pub fn in_string(&self) -> bool {
        self.in_string
    }
}
