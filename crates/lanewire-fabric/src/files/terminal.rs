//! What a terminal's log adds to a command's output: control codes, time stamps, prompts and pagers.

use std::borrow::Cow;

/// Removes control codes, and the characters that backspaces have erased. Lines keep their numbers.
pub fn without_codes(text: &str) -> Cow<'_, str> {
    if !text.bytes().any(|byte| matches!(byte, 0x1b | 0x07 | 0x08 | 0x1a)) {
        return text.into();
    }
    let (mut shown, mut rest) = (String::with_capacity(text.len()), text);
    while let Some(next) = rest.chars().next() {
        rest = &rest[next.len_utf8()..];
        let is_line_start = shown.is_empty() || shown.ends_with(['\n', '\r']);
        match next {
            '\x08' if !is_line_start => drop(shown.pop()),
            '\x07' | '\x08' | '\x1a' => {}
            '\x1b' => match after_code(rest, is_line_start) {
                Some(after) => rest = after,
                None => shown.push(next),
            },
            _ => shown.push(next),
        }
    }
    shown.into()
}

/// Skips the code that follows an escape character. Within a line, a code that moves the cursor is kept,
/// since it may be part of a description.
fn after_code(code: &str, is_line_start: bool) -> Option<&str> {
    if let Some(title) = code.strip_prefix(']') {
        let end = &title[title.find(['\x07', '\x1b', '\n'])?..];
        return end.strip_prefix('\x07').or_else(|| end.strip_prefix("\x1b\\"));
    }
    let Some(sequence) = code.strip_prefix('[') else {
        return ["(B", "=", ">"].iter().find_map(|short| code.strip_prefix(short));
    };
    sequence
        .trim_start_matches(|next: char| next.is_ascii_digit() || ";?".contains(next))
        .strip_prefix(|last: char| "mKhl".contains(last) || is_line_start && last.is_ascii_alphabetic())
}

/// Trims a line, and removes a pager's `--More--` or a logger's time stamp from its start.
pub fn without_margin(line: &str) -> &str {
    let line = line.trim();
    let line = line.strip_prefix("--More--").filter(|rest| !rest.starts_with('(')).unwrap_or(line);
    after_time_stamp(line).unwrap_or(line).trim_start()
}

/// Skips `10:00:00`, `2026-01-05 10:00:00.123` or `[Mon Jan 05 10:00:00 2026]`.
fn after_time_stamp(line: &str) -> Option<&str> {
    let is_numeric = |word: &str| word.bytes().all(|byte| b"0123456789-/:.,+TZ".contains(&byte));
    let is_time = |word: &str| is_numeric(word) && word.matches(':').count() >= 2;
    if let Some(inside) = line.strip_prefix('[') {
        let (stamp, rest) = inside.split_once(']')?;
        return stamp.split(' ').any(is_time).then_some(rest);
    }
    let split = |text| str::split_once(text, [' ', '\t']).unwrap_or((text, ""));
    let (first, rest) = line.starts_with(|first: char| first.is_ascii_digit()).then(|| split(line))?;
    let (second, after) = split(rest);
    if is_time(first) { Some(rest) } else { (is_numeric(first) && is_time(second)).then_some(after) }
}

/// Whether a line is the prompt of a shell or of an appliance, with or without a command.
pub fn is_prompt(line: &str) -> bool {
    let Some(at) = line.find(['$', '#', '%', '>', '❯', '➜']) else { return false };
    let (before, mut after) = (&line[..at], line[at..].chars());
    // A `#` after a space usually starts a comment. It does not in `switch1 [standalone: master] (config) #`,
    // `head:/tmp #` or `switch1 #`.
    let name = before.trim_end();
    let is_host = name.starts_with(char::is_alphabetic)
        && (name.ends_with([')', ']'])
            || name.contains(":/")
            || !name.contains([' ', '\t', ':']) && name.contains(|next: char| !next.is_uppercase()));
    let is_marked = after.next() != Some('#')
        || before.contains(['@', '~'])
        || !before.ends_with([' ', '\t', ':'])
        || is_host;
    is_marked
        && !line.starts_with(['>', '#'])
        && !before.contains(['"', '\'', '=', ',', ';'])
        && (after.next().is_none_or(char::is_whitespace) || before.contains('@') || is_host && name != before)
}

/// Whether a line comes from a pager, from the program that keeps the log, or from the end of a session.
pub fn is_remark(line: &str) -> bool {
    const STARTS: [&str; 9] = [
        "--More--",
        "(END)",
        "Script started",
        "Script done",
        "=~=~=",
        "Connection to ",
        "Shared connection to ",
        "Last login:",
        "```",
    ];
    let is_timing = |(name, time): (&str, &str)| {
        ["real", "user", "sys"].contains(&name.trim_end()) && time.ends_with('s')
    };
    STARTS.iter().any(|start| line.starts_with(start))
        || [":", "exit", "logout"].contains(&line)
        || line
            .strip_prefix("lines ")
            .is_some_and(|rest| rest.starts_with(|next: char| next.is_ascii_digit()))
        || line.find(|next: char| next.is_ascii_digit()).is_some_and(|at| is_timing(line.split_at(at)))
}
