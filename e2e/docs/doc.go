// Package docs tests the repository's Markdown pages: their Go code compiles,
// and their links lead somewhere.
//
// # Go blocks
//
// A block that starts with a package clause is a whole file, and must compile
// as it stands. One with no func main joins the page's previous whole file, if
// that has the same package name, so a test can follow its program.
//
// A page's other blocks are fragments, and are compiled together, apart from its
// whole files:
//
//   - Functions, types and blocks of declarations are seen by the whole page.
//   - Statements see the variables of the statements above them, and may declare
//     them again, leave them unused, and return anything.
//   - Imports are supplied for the standard library, for Backstop's packages and
//     for the names in the table called known.
//
// What a page does not show goes in a comment, which holds declarations or imports:
//
//	<!-- go: var b *amqpx.Broker -->
//	<!-- go: import "github.com/google/uuid" -->
//
// Any module that the library or e2e requires can be imported. Errors carry the
// page's line numbers.
//
// # Links
//
// A relative link or image must name a file or directory, and its anchor a
// heading. So must a mention of a page below docs/ in any other file, such as an
// error message. Links to other sites are not followed.
package docs
