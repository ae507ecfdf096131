//! Draws the report of [`blame`](super::blame) as an SVG heat map, with a column for each layer and a row for each kind of
//! tensor.

use std::collections::BTreeSet;

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::{BlamedTensor, Report};
use crate::common::error::{Error, Result};
use crate::common::escape::printable;

const FONT: &str = "sans-serif";
/// The width and the height of a cell, in pixels.
const CELL: i32 = 22;
/// The position of the first cell. The title lies above it, and the kinds' names to its left.
const ORIGIN: (i32, i32) = (180, 72);
/// The least width of the picture, which leaves room for the title and the key.
const MIN_WIDTH: i32 = 720;
/// The most characters of a kind's name that are shown.
const MAX_NAME_CHARS: usize = 22;

/// Returns the colour for a `share` of the largest divergence, from pale yellow to dark red. It follows the square root, so
/// that one very bad tensor does not hide all the others.
fn colour(share: f64) -> RGBColor {
    let depth = share.clamp(0.0, 1.0).sqrt();
    let channel = |pale: f64, dark: f64| (pale + depth * (dark - pale)) as u8;
    RGBColor(channel(255.0, 150.0), channel(247.0, 10.0), channel(220.0, 20.0))
}

impl Report {
    /// Returns an SVG heat map of the divergence that restoring each tensor would remove. A tensor outside the layers,
    /// such as the embedding, lies in a last column.
    pub fn plot(&self) -> Result<String> {
        self.draw()
            .map_err(|error| Error::Request(format!("cannot draw the plot: {error}")))
    }

    fn draw(&self) -> std::result::Result<String, DrawingAreaErrorKind<std::io::Error>> {
        let places = || self.tensors.iter().map(BlamedTensor::layer_and_kind);
        let layer_count = places()
            .filter_map(|(layer, _)| layer)
            .max()
            .map_or(0, |last| last as i32 + 1);
        let kinds: BTreeSet<&str> = places().map(|(_, kind)| kind).collect();
        let largest = self
            .tensors
            .iter()
            .filter_map(|tensor| tensor.kld_removed)
            .fold(f64::MIN_POSITIVE, f64::max);
        let (left, top) = ORIGIN;
        let bottom = top + CELL * kinds.len() as i32;
        let size = (
            MIN_WIDTH.max(left + CELL * (layer_count + 4)) as u32,
            bottom as u32 + 96,
        );

        let mut svg = String::new();
        let canvas = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        let label = |text: &str, side: HPos, at: (i32, i32)| {
            canvas.draw_text(text, &TextStyle::from((FONT, 15)).pos(Pos::new(side, VPos::Center)), at)
        };
        let cell = |(x, y): (i32, i32), style: ShapeStyle| {
            canvas.draw(&Rectangle::new([(x + 1, y + 1), (x + CELL - 1, y + CELL - 1)], style))
        };
        canvas.fill(&WHITE)?;
        let name = self.path.file_name().unwrap_or_default().to_string_lossy();
        canvas.draw_text(
            &format!("What hurts {}", printable(&name)),
            &(FONT, 21).into(),
            (16, 14),
        )?;
        let caption = "Mean KL divergence that restoring each tensor would remove. A black frame marks a mistake.";
        label(caption, HPos::Left, (16, 48))?;

        for (row, &kind) in (0..).zip(&kinds) {
            let y = top + row * CELL;
            label(
                &format!("{:.MAX_NAME_CHARS$}", printable(kind)),
                HPos::Right,
                (left - 8, y + CELL / 2),
            )?;
            for tensor in self.tensors.iter().filter(|tensor| tensor.layer_and_kind().1 == kind) {
                let column = tensor.layer_and_kind().0.map_or(layer_count + 1, |layer| layer as i32);
                let at = (left + column * CELL, y);
                cell(at, colour(tensor.kld_removed.map_or(1.0, |kld| kld / largest)).filled())?;
                if tensor.fault.is_some() {
                    cell(at, BLACK.stroke_width(2))?;
                }
            }
        }
        for layer in (0..layer_count).step_by(2) {
            label(
                &layer.to_string(),
                HPos::Center,
                (left + layer * CELL + CELL / 2, bottom + 12),
            )?;
        }
        label("Layer", HPos::Right, (left - 8, bottom + 12))?;
        for (index, share) in (0..).zip([0.0, 0.04, 0.2, 0.5, 1.0]) {
            let at = (left + index * 100, bottom + 48);
            cell(at, colour(share).filled())?;
            label(
                &format!("{:.4}", share * largest),
                HPos::Left,
                (at.0 + CELL + 4, at.1 + CELL / 2),
            )?;
        }
        canvas.present()?;
        drop(canvas);
        Ok(svg)
    }
}
