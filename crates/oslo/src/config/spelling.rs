//! Which option a name that sets nothing was meant for.

use super::OptionSpec;

/// What is known of the other programs that read the same files.
#[derive(Clone, Copy, Debug, Default)]
pub struct Neighbours {
    /// Sections and names that resemble our options, but are no mistakes.
    pub lookalikes: &'static [(&'static str, &'static str)],
    /// Our sections whose options no other program has in a section of its own.
    pub unmistakable_sections: &'static [&'static str],
}

/// The nearest option that `name` in `section` can have been meant for.
pub(super) fn meant<'a>(
    section: &str,
    name: &str,
    options: &'a [OptionSpec],
    neighbours: Neighbours,
) -> Option<&'a OptionSpec> {
    if neighbours.lookalikes.contains(&(section, name)) {
        return None;
    }
    let (section, name) = (plain(section), plain(name));
    let is_our_section = (options.iter()).any(|it| it.section.eq_ignore_ascii_case(&section));
    let candidates = options.iter().filter_map(|option| {
        let in_name = slips(&name, option.name)?;
        let in_section = slips(&section, &plain(option.section));
        // Other programs' sections may reuse any name.
        let may_be_meant = is_our_section
            || in_section.is_some()
            || neighbours.unmistakable_sections.contains(&option.section);
        may_be_meant.then_some(((in_name, in_section.unwrap_or(usize::MAX)), option))
    });
    let nearest = candidates.min_by_key(|(distance, _)| *distance);
    nearest.map(|(_, option)| option)
}

fn plain(name: &str) -> String {
    super::trim(name).to_lowercase().replace(['-', ' '], "_")
}

/// How many characters are missing, extra, wrong or swapped, if few enough for a name so long.
fn slips(written: &str, known: &str) -> Option<usize> {
    let most = (1 + known.len() / 10).min(3);
    // This spares the comparison of most pairs, and of any that is huge.
    let length = written.chars().take(known.len() + most + 1).count();
    if length.abs_diff(known.len()) > most {
        return None;
    }
    Some(strsim::osa_distance(written, known)).filter(|distance| *distance <= most)
}
